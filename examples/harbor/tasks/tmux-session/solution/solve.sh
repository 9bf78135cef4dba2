#!/bin/bash
set -eu
tmux new-session -d -s work
tmux send-keys -t work 'echo answer=$((6 * 7)); tmux wait-for -S printed' Enter
tmux wait-for printed
