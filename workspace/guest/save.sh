#!/bin/bash
# Prints the state of the project as records that end in NUL, then an empty record, then a pack of what is new.
# Arguments: the project's path, its path in the project's layer, a scratch folder, the repository's settings, the
# sandbox's root, and, if the work tree is the host's and need not be saved, where its repository is.
# Standard input: the objects that the host has, one a line.
#
# The agent's own `.git` is only read, and may be damaged or gone. The work is done in a scratch repository.
set -euo pipefail
project=$1
layer=$2
scratch=$3
root=$5
shared=$6
repository=${shared:-$project/.git}

record() { printf '%s %s\0' "$1" "$2"; }
theirs() { git --git-dir="$repository" "$@" 2>/dev/null; }

shopt -s nullglob dotglob
contents=("$project"/*)
if ((${#contents[@]} == 0)); then
    printf 'gone \0\0'
    exit
fi

# Its objects stay from one save to the next, so that what the host has already is not sent again.
rm -rf "$scratch"/{theirs,layer,info,shallow,index.lock,objects/info}
mkdir -p "$scratch"/{objects/info,refs,info}
echo 'ref: refs/heads/none' >"$scratch/HEAD"
printf '%s' "$4" >"$scratch/config"
# A list of alternates cannot hold every path, but it can name a link to one.
ln -s "$repository" "$scratch/theirs"
ln -s "$layer/.git" "$scratch/layer"
for source in theirs layer; do
    [[ ! -d $scratch/$source/objects ]] || echo "../$source/objects" >>"$scratch/objects/info/alternates"
done
for file in info/exclude shallow; do
    [[ ! -f $repository/$file ]] || cp "$repository/$file" "$scratch/$file"
done
cd "$project"
export GIT_DIR=$scratch GIT_WORK_TREE=$project WRITTEN=$project
[[ ! -d $layer/.git ]] || WRITTEN=$root/run/vmrun/disk/upper${project#"$root"}

# Records the work tree on top of the index $1, which says what is tracked and spares reading unchanged files.
write_tree() {
    rm -f "$scratch/index"
    [[ ! -f $1 ]] || cp -p "$1" "$scratch/index"
    # The index can miss a change: it has only sizes and whole seconds, and may be told to overlook a file. So whatever
    # has been written in this sandbox is entered anew, which makes git read it.
    git ls-files -z --stage | perl -0ne 'print if /^1\d+ \w+ 0\t(.*)\0/s and lstat "$ENV{WRITTEN}/$1" and (-f _ or -l _)' >"$scratch/written" &&
        git update-index -z --index-info <"$scratch/written" &&
        # Deletions go first, since a link may have taken the place of a folder.
        git diff-files -z --name-only --diff-filter=D | git update-index -z --force-remove --stdin &&
        git ls-files -z --modified --others --exclude-standard >"$scratch/changed" &&
        { grep -azv '/$' "$scratch/changed" || true; } | git update-index -z --add --remove --replace --stdin &&
        git write-tree --missing-ok
}
save_work_tree() {
    index=$repository/index
    [[ -f $index ]] || index=$layer/.git/index
    tree=$(write_tree "$index" 2>/dev/null || write_tree "$layer/.git/index")
    record tree "$tree"

    # Git lists a repository inside the project as a folder, and takes none of its files.
    while IFS= read -r -d '' path; do
        [[ $path != */ ]] || record nested "${path%/}"
    done <"$scratch/changed"
    git ls-files -z --stage | { grep -az '^160000 ' || true; } | while IFS= read -r -d '' entry; do
        path=${entry#*$'\t'}
        inside=("$path"/*)
        ((${#inside[@]} == 0)) || record nested "$path"
    done
}
if [[ -z $shared ]]; then
    save_work_tree
else
    tree=$(git rev-parse --verify --quiet "$(theirs rev-parse HEAD)^{tree}" || git mktree </dev/null)
    record tree "$tree"
fi
wanted=("$tree")

# Other work trees of the agent's repository: their commits are saved, and uncommitted work in them is pointed out.
for worktree in "$repository"/worktrees/*; do
    path=$(<"$worktree/gitdir") || continue
    path=${path%/.git}
    [[ -z $(git --git-dir="$worktree" --work-tree="$root$path" status --porcelain 2>/dev/null) || ! -d $root$path ]] || record nested "$path"
    if tip=$(git --git-dir="$worktree" rev-parse --verify HEAD 2>/dev/null); then
        record tip "$tip"
        wanted+=("$tip")
    fi
done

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
} | git pack-objects --revs --stdout --quiet --delta-base-offset --missing=allow-any
