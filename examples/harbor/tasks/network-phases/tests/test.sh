#!/bin/bash
(
    set -eux
    grep 'Example Domain' /app/allowed
    [ -s /app/refused ]
    if curl --silent http://example.com/; then exit 1; fi
)
echo $(($? == 0)) > /logs/verifier/reward.txt
