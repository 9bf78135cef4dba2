#!/busybox sh
# The test guest: a shell on port 23, with a tmpfs at /mem.
/busybox mkdir -p /bin /proc /sys /mem
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs -o size=100% tmpfs /mem
for module in /modules/*.ko; do insmod "$module"; done
ip address add 169.254.0.21/30 dev eth0
ip link set eth0 up
exec nc -ll -p 23 -e sh
