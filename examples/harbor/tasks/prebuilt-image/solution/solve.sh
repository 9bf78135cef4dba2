#!/bin/bash
set -eu
python3 -c "import sys; print(sum(map(int, sys.stdin)))" < numbers.txt > sum.txt
