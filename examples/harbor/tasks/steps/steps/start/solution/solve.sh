#!/bin/bash
set -eu
python3 -m http.server 8080 > /tmp/server.log 2>&1 &
until curl --silent --output /dev/null localhost:8080; do
    kill -0 $!
    sleep 0.5
done
