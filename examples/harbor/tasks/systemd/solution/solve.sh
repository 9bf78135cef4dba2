#!/bin/bash
set -eu
journalctl --unit greeter | grep '/etc/greeting: No such file'
echo hello > /etc/greeting
systemctl restart greeter
