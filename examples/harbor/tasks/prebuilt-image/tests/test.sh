#!/bin/bash
(
    set -eux
    [ "$(cat /app/sum.txt)" = 42 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
