#!/busybox sh
# The nested host's first process. It leaves the initramfs, out of which no jail can pivot.
set -e
/busybox mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do /busybox insmod "$module"; done
/busybox mkdir /disk
/busybox mount -t ext4 -o noatime /dev/vda /disk
exec /busybox switch_root /disk /bin/sh /run.sh
