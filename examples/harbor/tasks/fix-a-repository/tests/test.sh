#!/bin/bash
(
    set -eux
    python3 -B -c "from stats import mean; assert mean([1, 2]) == 1.5"
    [ "$(git rev-list --count HEAD)" = 2 ]
    git diff --quiet HEAD
)
echo $(($? == 0)) > /logs/verifier/reward.txt
