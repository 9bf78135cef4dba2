#!/bin/bash
(
    set -eux
    curl --silent --fail localhost:8080
)
echo $(($? == 0)) > /logs/verifier/reward.txt
