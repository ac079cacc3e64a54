#!/bin/bash
# Reads a tar archive of one `item`, and makes it the absolute path $1, or $2 inside that if it is a folder.
# $3 says whether a file may be replaced. The tools are the base's, since an image's may lack these options.
set -euo pipefail
target=$1
[[ ! -d $target ]] || target=$target/$2
if [[ -d $target ]] || [[ $3 != true && (-e $target || -L $target) ]]; then
    echo "$target exists; --force replaces a file, and never a folder" >&2
    exit 1
fi
staging=$(mktemp -d "${target%/*}/.vmrun-copy.XXXXXX")
trap 'rm -rf "$staging"' EXIT
/run/vmrun/helper tar --extract --file=- --ignore-zeros --directory="$staging"
/run/vmrun/helper mv --no-target-directory "$staging/item" "$target"
