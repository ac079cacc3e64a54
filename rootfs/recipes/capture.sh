#!/bin/bash
# Makes a layer of all that this machine has written. It runs in the base, and sees the machine's root at /mnt.
# Arguments: the project's path or nothing, and then paths that must not be in the layer.
#
# Of the project, the layer keeps only what git ignores: anything else would hide the user's later versions. Each path
# that it keeps is printed as an `output`, and some of the other changes as `dropped`.
project=$1
disk=/mnt/run/vmrun/disk
upper=$disk/upper
shift

for path; do rm -rf "${upper:?}$path"; done
mkdir -p "$disk/outputs"
if [[ -n $project ]]; then
    cd "$upper$project" || exit
    printf '%s\n' node_modules/ .venv/ __pycache__/ '*.egg-info/' >"$disk/ignored"
    git -C "/mnt$project" -c safe.directory='*' -c core.excludesFile="$disk/ignored" -c core.fsmonitor=false --no-optional-locks \
        status --porcelain -z --no-renames --untracked-files=all --ignored=matching --ignore-submodules=all >"$disk/status"
    while IFS= read -r -d '' entry; do
        path=${entry#'!! '}
        [[ $path != "$entry" && $path =~ ^[[:print:]]+$ && (-e $path || -L $path) ]] || continue
        # Python would write these anew, since the files that they stand for get new times.
        [[ $path != *__pycache__/ ]] || { rm -rf -- "$path" && continue; }
        # A project's files are dated before their layer, so a build would take newer outputs for current ones.
        [[ $path =~ (node_modules|venv)/$ ]] || find "./$path" -exec touch -h -d @1 {} +
        folder=$(dirname -- "$path")
        install -d "$disk/outputs/$folder"
        mv -- "${path%/}" "$disk/outputs/$folder/"
        echo "output $path"
    done <"$disk/status"
    find . -name .git -prune -o -type f -newer /mnt/run/vmrun/began -printf 'dropped %P\n' | sed -n 1,8p
    cd / && rm -rf "${upper:?}$project"
fi

# What `update-ca-certificates` has made of the sandbox's authority.
find "$upper/etc/ssl" \( -name vmrun.pem -o -lname vmrun.pem \) -delete
rm -rf "$upper"/{tmp,run,var/tmp,var/cache/apt}
if [[ -n $project ]]; then
    make_folders "$upper" "$project" /mnt
    find "$disk/outputs" -type d -uid 0 -exec chown 1000:1000 {} +
    mv -T "$disk/outputs" "$upper$project"
fi
write_layer "$upper"
