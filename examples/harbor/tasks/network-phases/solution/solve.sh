#!/bin/bash
set -eu
curl --silent --show-error --fail http://example.com/ > allowed
curl --silent http://example.org/ || echo $? > refused
