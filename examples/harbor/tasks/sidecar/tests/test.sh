#!/bin/bash
(
    set -eux
    [ "$(cat /app/price.txt)" = '$42' ]
    [ "$(cat /app/seen.txt)" = '536870912 $42 Dockerfile docker-compose.yaml' ]
    [ "$(cat /tmp/orders)" = 1 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
