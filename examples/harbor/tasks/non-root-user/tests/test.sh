#!/bin/bash
(
    set -eux
    [ "$(id -u):$HOME:$PWD" = 4321:/home/analyst:/home/analyst/work ]
    [ ! -w /etc/passwd ]
    [ "$(tail -n 1 notes.txt)" = analyst ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
