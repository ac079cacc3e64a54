#!/bin/busybox sh
# shellcheck shell=dash
# The init of scripts/lab. The job's output goes to the second serial port, and its status to the third.
set -e
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done
mkdir -p /dev /host /disk /new
mount -t devtmpfs dev /dev
mount -t virtiofs -o ro root /host
until [ -b /dev/vda ]; do sleep 0.1; done
mount -t ext4 -o noinit_itable /dev/vda /disk
mkdir /disk/upper /disk/work /disk/scratch
mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work root /new
mkdir -p /new/scratch
mount --bind /disk/scratch /new/scratch
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/pts /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
chmod 666 /dev/kvm
ip link set lo up
# What systemd gives a login.
ulimit -Hn 524288
cp /job /bin/busybox /new/
# shellcheck disable=SC2016 # The new root's shell expands it.
exec switch_root /new /busybox sh -c '/bin/bash /job </dev/null >/dev/ttyS1 2>&1; echo $? >/dev/ttyS2; /busybox sleep 0.3; /busybox reboot -f'
