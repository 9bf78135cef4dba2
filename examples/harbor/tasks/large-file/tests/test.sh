#!/bin/bash
(
    set -eux
    [ "$(du --block-size=1M /data/reserved | cut -f 1)" -ge 9216 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
