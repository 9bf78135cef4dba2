#!/bin/bash
(
    set -eux
    tmux capture-pane -p -t work | grep answer=42
)
echo $(($? == 0)) > /logs/verifier/reward.txt
