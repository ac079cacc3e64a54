#!/bin/bash
# Adds the pack on standard input, and makes the work tree and the index what they are on the host.
# Arguments: the project's path, the work tree's tree, and the index's tree.
set -euo pipefail
cd "$1"
[[ -d .git/objects ]] || mkdir -p .git/{objects,refs/heads,refs/tags,hooks}
git index-pack --stdin >/dev/null
git read-tree --reset -u "$2"
[[ $2 == "$3" ]] || git read-tree --reset "$3"
