#!/bin/bash
set -eu
echo "$GREETING $RELEASE" > "$REPORT"
