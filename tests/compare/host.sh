#!/bin/sh
# Usage: host.sh TREE SUITE SCRATCH COMMAND...
# Runs a command as `user`, in TREE with its changes kept in SCRATCH. This is the first process of
# new namespaces, whose only network is loopback.
set -eu
umask 022
tree=$1 suite=$2 scratch=$3 root=$3/root
shift 3

mkdir -p "$scratch/upper" "$scratch/work" "$root"
mount -t overlay -o "lowerdir=$tree,upperdir=$scratch/upper,workdir=$scratch/work" overlay "$root"
cd "$root"
cp -r "$suite/." suite
chmod -R a+rX suite
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/pts dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
cp -a /dev/full /dev/null /dev/random /dev/tty /dev/urandom /dev/zero dev
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
ip link set lo up
hostname compare
printf '127.0.0.1 localhost\n::1 localhost\n127.0.1.1 compare\n' >etc/hosts

# A command in a sandbox has no terminal and ignores no signal. This shell stays, to reap orphans.
setsid env --default-signal chroot --userspec=1000:1000 . "$@"
exit
