#!/bin/bash
set -eu
tr a-z A-Z < word.txt > loud
