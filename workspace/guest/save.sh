#!/bin/bash
# Prints the state of the project as records that end in NUL, then an empty record, then a pack of what is new.
# Arguments: the project's path, its path in the project's layer, a scratch folder, and the repository's settings.
# Standard input: the objects that the host has, one a line.
#
# The agent's own `.git` is only read, and may be damaged or gone. The work is done in a scratch repository.
set -euo pipefail
project=$1
layer=$2
scratch=$3

record() { printf '%s %s\0' "$1" "$2"; }
theirs() { git --git-dir="$project/.git" "$@" 2>/dev/null; }

shopt -s nullglob dotglob
contents=("$project"/*)
if ((${#contents[@]} == 0)); then
    printf 'gone \0\0'
    exit
fi

rm -rf "$scratch"
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{objects/info,refs,info}
echo 'ref: refs/heads/none' >"$scratch/HEAD"
printf '%s' "$4" >"$scratch/config"
# A list of alternates cannot hold every path, but it can name a link to one.
ln -s "$project/.git" "$scratch/theirs"
ln -s "$layer/.git" "$scratch/layer"
for source in theirs layer; do
    [[ ! -d $scratch/$source/objects ]] || echo "../$source/objects" >>"$scratch/objects/info/alternates"
done
for file in info/exclude shallow; do
    [[ ! -f $project/.git/$file ]] || cp "$project/.git/$file" "$scratch/$file"
done
cd "$project"
export GIT_DIR=$scratch GIT_WORK_TREE=$project

# Records the work tree on top of the index $1, which says what is tracked and spares reading unchanged files.
write_tree() {
    rm -f "$scratch/index"
    [[ ! -f $1 ]] || cp -p "$1" "$scratch/index"
    git ls-files -z --modified --others --exclude-standard >"$scratch/changed" &&
        { grep -azv '/$' "$scratch/changed" || true; } | git update-index -z --add --remove --replace --stdin &&
        git write-tree
}
index=$project/.git/index
[[ -f $index ]] || index=$layer/.git/index
tree=$(write_tree "$index" 2>/dev/null || write_tree "$layer/.git/index")
record tree "$tree"
wanted=("$tree")

# Git lists a repository inside the project as a folder, and takes none of its files.
while IFS= read -r -d '' path; do
    [[ $path != */ ]] || record nested "${path%/}"
done <"$scratch/changed"

if head=$(theirs rev-parse --verify 'HEAD^{commit}'); then
    record head "$head"
    wanted+=("$head")
fi
for tip in $(theirs for-each-ref --format='%(objectname)' refs/heads || true) $(theirs rev-list --walk-reflogs refs/stash || true); do
    record tip "$tip"
    wanted+=("$tip")
done
printf '\0'

{
    printf '%s\n' "${wanted[@]}"
    git cat-file --batch-check='^%(objectname)' | { grep '^^' || true; }
} | git pack-objects --revs --stdout --quiet --delta-base-offset
