#!/bin/bash
(
    set -eux
    [ "$(cat /reports/v1.2.txt)" = "hello, world v1.2" ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
