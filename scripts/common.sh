#!/bin/bash
# Shared by the other scripts, which source it.
set -euo pipefail

# Outside any home folder, because the tests run as another user when the scripts run as root.
work=${VMRUN_TEST_FOLDER:-/var/tmp/vmrun-test}
# Debian 13's kernel and busybox, and QEMU from its backports, unpacked but not installed.
lab_tools=$work/lab-tools-backports

# Runs this script again as root, with the caller's settings.
become_root() {
    [[ $EUID == 0 ]] || exec sudo --preserve-env=PATH,VMRUN_TEST_FOLDER,LAB_CPUS,LAB_MEMORY,LAB_TIMEOUT,LAB_SILENCE,ROUNDS "$0" "$@"
}

as_root() {
    if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    local package missing=()
    command -v dpkg-query >/dev/null || { echo "the tests need Debian or a container of it, for: $*" >&2 && return 1; }
    for package in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    as_root apt-get update -q
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
}

has_kvm() {
    grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -e /dev/kvm ]]
}

debian_mirror() {
    # shellcheck disable=SC2016 # The field is apt's to expand.
    apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Identifier: Packages' \
        "Release: $(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" | sed -n 1p
}

need_lab_tools() {
    [[ ! -e $lab_tools/ready ]] || return 0
    need_packages mmdebstrap debian-archive-keyring cpio kmod xz-utils zstd e2fsprogs
    rm -rf "$lab_tools"
    mkdir -p "$work"
    local mirror
    mirror=$(debian_mirror)
    mmdebstrap --quiet --variant=extract --include=virtiofsd,busybox-static,linux-image-cloud-amd64 \
        --include={qemu-system-{x86,common,data},seabios}/trixie-backports \
        trixie "$lab_tools" "deb $mirror trixie main" "deb $mirror trixie-backports main"
    depmod -b "$lab_tools/usr" "$(ls "$lab_tools/usr/lib/modules")"
    touch "$lab_tools/ready"
}

# Puts busybox and the modules $2... into the folder $1, named so that they sort in the order to load them.
fill_initramfs() {
    local folder=$1 module number=10
    mkdir -p "$folder"/{bin,modules}
    cp "$lab_tools/usr/bin/busybox" "$folder/bin/"
    for module in $(modprobe -d "$lab_tools/usr" -S "$(ls "$lab_tools/usr/lib/modules")" -a --show-depends "${@:2}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
        number=$((number + 1))
        xz -dc "$module" >"$folder/modules/$number.ko"
    done
}

pack_initramfs() {
    (cd "$1" && find . | cpio -o -H newc --quiet)
}
