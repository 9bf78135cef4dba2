#!/bin/bash
set -eu
curl --silent --show-error --fail localhost:8080/greeting > greeting.txt
