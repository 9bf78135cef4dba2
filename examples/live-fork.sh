#!/bin/bash
# Forks a sandbox in the middle of its work. Needs a node, and `ortet` on PATH or in $ORTET.
set -euo pipefail

ortet=${ORTET:-ortet}
sandboxes=()
trap '[ ${#sandboxes[@]} = 0 ] || "$ortet" rm "${sandboxes[@]}"' EXIT

counter='
import os
for count in range(1, 1000):
    open("/tmp/ask").read()
    with open("/tmp/answer", "w") as answer:
        print(f"pid {os.getpid()}, count {count}, random {os.urandom(4).hex()}", file=answer)
'

ask() {
    echo "  $1 $2: $("$ortet" exec -n "$2" sh -c 'echo >/tmp/ask; cat /tmp/answer')"
}

echo "Starting a sandbox. A new node first makes its base template, which takes a few minutes."
parent=$("$ortet" start --detach --quiet base)
sandboxes+=("$parent")

echo "A Python process in it keeps a count in RAM, and adds one whenever it is asked:"
"$ortet" exec -n "$parent" sh -c \
    'mkfifo /tmp/ask /tmp/answer; setsid python3 -c "$1" >/dev/null 2>&1 &' sh "$counter"
ask parent "$parent"
ask parent "$parent"

start=$(date +%s%3N)
children=$("$ortet" fork "$parent" --count 4 --quiet)
echo "Forked 4 copies in $(($(date +%s%3N) - start)) ms. Each has that process, and counts on alone:"
mapfile -t -O 1 sandboxes <<<"$children"
for child in "${sandboxes[@]:1}"; do
    ask "child " "$child"
done
ask parent "$parent"
