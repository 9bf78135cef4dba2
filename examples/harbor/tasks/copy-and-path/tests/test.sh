#!/bin/bash
(
    set -eux
    [ "$(command -v shout)" = /opt/tools/bin/shout ]
    [ "$(cat /app/answer)" = HELLO ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
