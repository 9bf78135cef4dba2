#!/bin/bash
(
    set -eux
    [ "$(cat /proc/1/comm)" = systemd ]
    systemctl is-active greeter
)
echo $(($? == 0)) > /logs/verifier/reward.txt
