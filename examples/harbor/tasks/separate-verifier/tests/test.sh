#!/bin/bash
(
    set -eux
    [ ! -e /app/notes ]
    [ "$(/app/answer)" = 42 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
