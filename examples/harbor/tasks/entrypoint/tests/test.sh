#!/bin/bash
(
    set -eux
    [ "$(cat /app/greeting.txt)" = "hello from the entrypoint" ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
