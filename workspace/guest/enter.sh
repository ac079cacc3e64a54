#!/bin/bash
# Adds the pack on standard input, and makes the work tree and the index what they are on the host.
# Arguments: the project's path, the work tree's tree, the index's tree, and perhaps a tree of ignored files.
set -euo pipefail
cd "$1"
[[ -d .git/objects ]] || mkdir -p .git/{objects,refs/heads,refs/tags,hooks}
# In a partial clone, git must know that what the pack refers to may be missing.
promised=()
[[ $(<.git/config) != *'promisor = '* ]] || promised=(--promisor)
git index-pack --stdin "${promised[@]}" >/dev/null
git read-tree --reset -u "$2"
[[ $2 == "$3" ]] || git read-tree --reset "$3"
if [[ -n ${4:-} ]]; then
    GIT_INDEX_FILE=.git/ignored git -c core.sparseCheckout=false read-tree --reset -u "$4"
    rm .git/ignored
fi
