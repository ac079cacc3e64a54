#!/bin/bash
# Writes the absolute path $1 as a tar archive.
set -euo pipefail
cd -- "${1%/*}/"
exec tar --create --hard-dereference --file=- "./${1##*/}"
