# Describes each file that a workload left in /work, one on a line.
set -eo pipefail
export PATH=/usr/bin:/bin LC_ALL=C
cd /work
find . -printf '%p\t%y %m %U:%G %l\n' | sort
find . -type f -exec sha256sum {} + | sed -E 's/(\S+)  (.*)/\2 (content)\t\1/' | sort
