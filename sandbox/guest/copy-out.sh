#!/bin/bash
# Writes the absolute path $1 as a tar archive. The tar is the base's, under any image.
set -euo pipefail
cd -- "${1%/*}/"
exec /run/vmrun/helper tar --create --hard-dereference --file=- "./${1##*/}"
