#!/bin/bash
# Comes before the scripts that install Debian's packages. It runs as root.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
has_lists=

# The lists that a layer has may name packages that Debian has replaced since.
install_packages() {
    [[ -n $has_lists ]] || apt-get update -q >&2
    has_lists=yes
    apt-get install -qy --no-install-recommends "$@" >&2
}
