#!/bin/bash
# Builds a kernel for `--kernel` from Debian's source package and the `config` beside this script. It needs Debian,
# or a sandbox, with: sudo apt-get install bc bison build-essential flex libelf-dev xz-utils
#
#   kernels/build.sh OUTPUT
set -euo pipefail
output=$(realpath "${1:?usage: kernels/build.sh OUTPUT}")
config=$(dirname "$(realpath "$0")")/config
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

package=$(apt-cache depends linux-source | awk '/Depends: linux-source-/ { print $2 }')
apt-get download "$package"
dpkg-deb --fsys-tarfile ./*.deb | tar -xO "./usr/src/$package.tar.xz" | tar -xJ --strip-components=1
make -s tinyconfig >/dev/null
scripts/kconfig/merge_config.sh -m .config "$config" >/dev/null
make -s olddefconfig
missing=$(grep '^CONFIG_' "$config" | grep -vxFf .config || true)
[[ -z $missing ]] || { printf 'this kernel does not take:\n%s\n' "$missing" >&2 && exit 1; }
make -s -j"$(nproc)" bzImage
cp arch/x86/boot/bzImage "$output"
