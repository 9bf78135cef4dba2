#!/bin/bash
set -eu
id -un >> notes.txt
