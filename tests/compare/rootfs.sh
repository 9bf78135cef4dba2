#!/bin/sh
# Usage: rootfs.sh short|full FOLDER PIP
# Makes the root filesystem of `cargo xtask compare`, as FOLDER/tree and FOLDER/tree.tar.
set -eu
umask 022
size=$1 tree=$2/tree pip=$3

packages="base-files base-passwd bash coreutils dash findutils grep gzip libc-bin netbase
    perl-base sed python3 libpython3.11-testsuite sqlite3"
[ "$size" = short ] || packages="$packages gcc git libc6-dev libstdc++6 make stress-ng zlib1g-dev"

# Always Debian 12, since exceptions.toml names the tests of its Python. The packages are only
# unpacked, which takes a fraction of the time, so what their scripts would do follows below.
apt-config dump Acquire::http::Proxy Acquire::Check-Valid-Until Acquire::Check-Date >"$2/apt.conf"
mmdebstrap --quiet --variant=extract --aptopt="$2/apt.conf" --include="$(echo $packages)" \
    bookworm "$tree"
cd "$tree"
mkdir -p dev proc sys tmp home/user work suite
chmod 1777 tmp
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
echo user:x:1000:1000::/home/user:/bin/bash >>etc/passwd
echo user:x:1000: >>etc/group
chown 1000:1000 home/user work
# With no DNS, no test can ask an outside server for a name.
printf '%s: files\n' passwd group hosts services protocols >etc/nsswitch.conf

if [ "$size" = full ]; then
    "$pip" install --quiet --disable-pip-version-check --root-user-action=ignore --no-compile \
        --only-binary=:all: --python-version=3.11 --target=usr/lib/python3/dist-packages \
        numpy==2.2.6 polars==2.2.0
    find usr/lib/python3/dist-packages -name tests -prune -exec rm -r {} +
    mkdir -p usr/src
    cp -r usr/share/doc/zlib1g-dev/examples usr/src/zlib-examples
    # The linker's optimizer, the sanitizers and Perl's library: large, and no workload uses them.
    rm -rf usr/lib/gcc/*/*/lto1 usr/bin/*lto-dump* usr/lib/gcc/*/*/lib*san* usr/lib/*/lib*san.so* \
        usr/lib/*/perl usr/share/perl
fi
rm -rf dev/* etc/apt etc/hostname etc/resolv.conf var/cache var/lib/apt \
    usr/share/doc usr/share/info usr/share/locale usr/share/man

# Or each run would compile what it imports. Of CPython's tests, only those that the workloads use.
chroot . /usr/bin/python3 -m compileall -q -x '/(test|lib2to3)/' /usr/lib/python3.11 /usr/lib/python3
chroot . /bin/sh -c 'cd /usr/lib/python3.11/test && /usr/bin/python3 -m compileall -q support \
    __init__.py lock_tests.py test_*io.py test_*math.py test_*poll.py test_select*.py test_socket.py \
    test_signal.py test_subprocess.py test_thread*.py test_float.py test_long.py'
tar --create --numeric-owner --sort=name --file ../tree.tar .
