#!/bin/sh
# Starts the code interpreter's server in the background, and again whenever it ends.
cd /
ulimit -n "$(ulimit -H -n)"
exec env -i LANG=C.UTF-8 /usr/bin/setsid --fork /bin/sh -c '
    while true; do
        /usr/bin/python3 -I -m ortet_interpreter.server
        /usr/bin/sleep 1
    done' </dev/null >>/var/log/code-interpreter.log 2>&1
