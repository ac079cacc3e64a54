#!/bin/bash
# Adds the pack on standard input, and makes the work tree and the index what they are on the host.
# Arguments: the project's path, the tree that is checked out or nothing, the work tree's tree, the index's tree, and
# perhaps a tree of ignored files.
set -euo pipefail
cd "$1"
[[ -d .git/objects ]] || mkdir -p .git/{objects,refs/heads,refs/tags,hooks}
# In a partial clone, git must know that what the pack refers to may be missing.
promised=()
[[ $(<.git/config) != *'promisor = '* ]] || promised=(--promisor)
git index-pack --stdin "${promised[@]}" >/dev/null
# Given the old tree too, git looks only at the files that differ. Where nothing is staged, the index stays as it is.
if [[ $2 == "$3" ]]; then
    index=$2
elif [[ $2 == "$4" ]]; then
    git read-tree --reset -u --index-output=.git/unused "$2" "$3"
    rm .git/unused
    index=$2
else
    git read-tree --reset -u ${2:+"$2"} "$3"
    index=$3
fi
[[ $index == "$4" ]] || git read-tree --reset "$4"
if [[ -n ${5:-} ]]; then
    GIT_INDEX_FILE=.git/ignored git -c core.sparseCheckout=false read-tree --reset -u "$5"
    rm .git/ignored
fi
