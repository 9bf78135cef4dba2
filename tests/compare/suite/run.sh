# Usage: run.sh WORKLOAD short|full [LEFT_OUT_TEST...]
# Starts a workload in the same surroundings, wherever it runs. A workload prints one line for each
# test: its name, a tab and its result. It keeps in /work the files that are to be compared, and
# writes to /tmp/details what only explains a failure.
export HOME=/home/user PATH=/usr/bin:/bin LC_ALL=C.UTF-8 TZ=UTC PYTHONHASHSEED=0
export SIZE=$2 LEFT_OUT="${*:3}"
umask 022
ulimit -c 0 -n 2048
cd /work || exit
: >>/tmp/details

# Usage: check NAME COMMAND...
# One test, whose result is the command's exit code and output.
check() {
    local output
    if [[ " $LEFT_OUT " == *" $1 "* ]]; then
        printf '%s\tleft out\n' "$1"
        return
    fi
    output=$("${@:2}")
    printf '%s\texit %s: %s\n' "$1" $? "${output//$'\n'/ | }"
}

set -o pipefail
. "/suite/$1.sh"
