#!/bin/bash
set -eu
shout hello > answer
