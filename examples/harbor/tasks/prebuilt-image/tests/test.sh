#!/bin/bash
(
    set -eux
    [ "$(cat /srv/sum.txt)" = 42 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
