#!/bin/bash
set -eu
echo $(($(paste -s -d + numbers))) > sum
