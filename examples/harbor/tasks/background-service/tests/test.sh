#!/bin/bash
(
    set -eux
    [ "$(curl --silent --fail localhost:8080/status)" = "up and running" ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
