#!/bin/bash
# Comes before every script that builds a layer.
set -euo pipefail

# Writes the folder $1 to the output disk and prints the image's size. Data is stored whole and in aligned blocks,
# so that a guest can map it directly.
write_layer() {
    mkfs.erofs --quiet -Enoinline_data /dev/vmrun/output "$1" >&2
    sync /dev/vmrun/output
    # The superblock is at byte 1024, and has the count of 4 KiB blocks at offset 36.
    echo "size $(($(od -An -tu4 -j1060 -N4 /dev/vmrun/output) * 4096))"
}

# Makes the absolute path $2 under the folder $1. A folder of a layer hides the owner and mode of the same folder in
# the layers below, so those that exist in this machine's root, or under $3, are copied from there.
make_folders() {
    local root=$1 path=$2 model=${3:-}$2
    [[ $path == / ]] || make_folders "$root" "$(dirname "$path")" "${3:-}"
    mkdir -p "$root$path"
    if [[ -d $model ]]; then
        chown --reference="$model" "$root$path"
        chmod --reference="$model" "$root$path"
    fi
}
