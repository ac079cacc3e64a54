#!/bin/bash
# Adds the pack on standard input and changes some files, unless one of them has changed again meanwhile.
# Arguments: the project's path, trees with those files before and after, and perhaps a commit for HEAD to move to.
set -euo pipefail
cd "$1"
git index-pack --stdin >/dev/null

scratch=$(mktemp -d -p .git)
trap 'rm -rf "$scratch"' EXIT
only_those() { GIT_INDEX_FILE=$scratch/index git -c core.sparseCheckout=false -c core.hooksPath=/dev/null "$@"; }
only_those read-tree "$2"
only_those update-index -q --ignore-missing --refresh
only_those read-tree -m -u "$2" "$3"

[[ -z ${4:-} ]] || git -c core.hooksPath=/dev/null reset --quiet --mixed "$4"
