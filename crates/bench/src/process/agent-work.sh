#!/bin/bash
# Times a few things that coding agents do. Prints "name milliseconds" for each.
export PATH=/usr/local/bin:/usr/bin:/bin
HOME=$(mktemp -d) && cd "$HOME" || exit
export HOME
trap 'rm -rf "$HOME"' EXIT
library=$(python3 -c 'import os; print(os.path.dirname(os.__file__))') || exit

step() {
    local name=$1 start=${EPOCHREALTIME/./}
    shift
    "$@" >/dev/null 2>&1 || { echo "$name failed" >&2; exit 1; }
    echo "$name $(((${EPOCHREALTIME/./} - start) / 1000))"
}
spawn() { for _ in $(seq 100); do /bin/true; done; }
python_start() { for _ in 1 2 3 4 5; do python3 -c 'import json, re, argparse'; done; }
commit() {
    mkdir repo && cp -r "$library"/{email,asyncio,json,http,xml,unittest,logging} repo && cd repo &&
        git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm x &&
        git status && cd ..
}

step spawn100 spawn
step python_start5 python_start
step python_loop python3 -c 'print(sum(i*i for i in range(3_000_000)))'
step git_commit commit
step compileall python3 -m compileall -f -q repo
step grep grep -rc --include='*.py' import "$library"
