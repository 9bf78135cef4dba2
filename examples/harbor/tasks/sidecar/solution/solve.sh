#!/bin/bash
set -eu
curl --silent --show-error --fail http://shop:8000/order > price.txt
echo "$(cat /sys/fs/cgroup/memory.max)" "$PRICE" $(LC_ALL=C ls -A /source) > seen.txt
