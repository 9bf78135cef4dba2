#!/bin/bash
(
    set -eux
    [ ! -e /scaffolding ]
    [ "$(cat /app/sum)" = 5050 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
