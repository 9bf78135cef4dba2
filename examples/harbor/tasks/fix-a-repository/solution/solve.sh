#!/bin/bash
set -eu
sed -i 's|//|/|' stats.py
git commit --quiet --all --message 'Keep the fraction of a mean'
