#!/bin/bash
# Installs the base. The builder's root is the essential packages, unpacked but never set up.
# Arguments: how many of the packages on standard input are in that root, and apt's sources.
essential_count=$1
apt_sources=$2
root=/scratch/root
export DEBIAN_FRONTEND=noninteractive LANG=C PATH=/usr/sbin:/usr/bin

mkfs.ext4 -q -O ^has_journal -E nodiscard,lazy_itable_init=1 /dev/vmrun/writable
mkdir /scratch
mount -o noinit_itable,noatime /dev/vmrun/writable /scratch
mkdir -p "$root"/{dev,proc,packages,var/lib/dpkg,etc/dpkg/dpkg.cfg.d}
tar -x -m -b 256 -B -C "$root/packages"
cp -a /bin /sbin /lib /lib64 /usr /etc /var /tmp "$root"
mount --bind /dev "$root/dev"
mount --bind /proc "$root/proc"
touch "$root/var/lib/dpkg/status"
cat >"$root/etc/dpkg/dpkg.cfg.d/vmrun" <<'EOF'
# A sandbox has no use for manuals or translations, and its disk is flushed when it stops.
force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*/*
EOF
# Packages must not start services in a machine that has no service manager.
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod +x "$root/usr/sbin/policy-rc.d"

inside() { chroot "$root" "$@"; }
# Standard output carries only dpkg's progress. Of its many words, those around a failure go to the log.
install() {
    inside dpkg --status-fd 3 --force-confnew "$@" 3>&1 >/scratch/log 2>&1 && return
    grep -m1 -B12 -A3 'dpkg: error' /scratch/log >&2 || tail /scratch/log >&2
    return 1
}

cd "$root"
packages=(packages/*.deb)
essential=("${packages[@]:0:essential_count}")
# Every other package's scripts assume users, groups and an awk.
ln -s mawk usr/bin/awk
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
# Nothing is configured yet, so no pre-dependency can be met. The files that they stand for are all there.
install --no-triggers --force-depends --install "${essential[@]}"
install --no-triggers --force-depends --unpack "${packages[@]:essential_count}"

index_modules() {
    dpkg-deb --fsys-tarfile packages/kernel | tar -x ./usr/lib/modules
    inside depmod "$(basename usr/lib/modules/*)"
}
# With the lists in place, `apt-get install` works at once.
fetch_lists() {
    printf '%s' "$apt_sources" >etc/apt/sources.list.d/debian.sources
    echo 'Acquire::Languages "none";' >etc/apt/apt.conf.d/90vmrun
    cp /run/vmrun/ca.pem packages/
    inside apt-get -o Acquire::https::CAInfo=/packages/ca.pem update >&2 || echo "the base has no package lists" >&2
}
# dpkg keeps only one CPU busy.
(fetch_lists; index_modules) &
beside=$!
# This one checks every dependency.
install --configure --pending

echo "step: Finishing the base image"
wait $beside
inside apt-cache gencaches >&2

inside useradd --create-home --uid 1000 --user-group --shell /bin/bash agent
cat >etc/sudoers.d/vmrun <<'EOF'
agent ALL=(ALL:ALL) NOPASSWD: ALL
Defaults !fqdn
Defaults env_keep += "SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE DEBIAN_FRONTEND"
EOF
chmod 440 etc/sudoers.d/vmrun
# A project may lie anywhere that it does on the host, and the agent must be able to walk there.
chmod 755 root

# Init would otherwise make this mount point at every first start.
mkdir -p run/vmrun

umount dev proc
rm -rf packages etc/resolv.conf etc/hostname etc/hosts etc/machine-id tmp/* var/log/*.log var/cache/debconf/*-old var/lib/dpkg/*-old
write_layer "$root"
