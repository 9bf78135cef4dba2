# Sets the nested host up. A call of `step` for each program to run is appended.
set -e
export PATH=/opt/bin:/bin HOME=/tmp ORTET_TEST_NESTED=1 ORTET_REQUIRE_UBLK=1
# The emulator does not speculate, and is slow at the code that guards against it.
export ORTET_TEST_CONFIG='vmm.kernel_args = "mitigations=off"'
modules=/lib/modules/$(uname -r)
mkdir -p /dev /proc /sys /tmp "$modules"
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t ext4 -o ro /dev/vdb "$modules"
/opt/bin/modprobe -a kvm-amd fuse tun veth
/opt/bin/modprobe ublk_drv || echo "This kernel has no ublk."
ip link set lo up
echo "Linux $(uname -r)"
qemu-system-x86_64 --version | head -n 1
if [ -e /opt/bin/firecracker ]; then firecracker --version | grep Firecracker | head -n 1; fi

# step NAME VMM FRONTEND PROGRAM [ARGUMENT]...
step() {
    name=$1 started=$(date +%s) outcome=passed
    export ORTET_TEST_VMM="$2" ORTET_TEST_FRONTEND="$3"
    shift 3
    echo "nested: starting $name"
    "$@" </dev/null || outcome=FAILED
    printf '\nnested: %s in %s s: %s\n' $outcome $(($(date +%s) - started)) "$name"
}
