#!/bin/bash
set -eu
fallocate --length 9GiB /tmp/reserved
mv /tmp/reserved /data/reserved
