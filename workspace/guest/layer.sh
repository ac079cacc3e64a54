#!/bin/bash
# Makes a project's layer from the pack on standard input. It runs in a builder, after rootfs/recipes/layer.sh.
# Arguments: the project's path, the tree to check out, and the repository's settings.
path=$1
tree=$2
settings=$3
root=/run/vmrun/disk/layer

make_folders "$root" "$path"
cd "$root$path" || exit
mkdir -p .git/{objects,refs/heads,refs/tags,hooks}
echo 'ref: refs/heads/main' >.git/HEAD
printf '%s' "$settings" >.git/config
git index-pack --stdin >/dev/null

# Git rereads every file that is not older than the index, so the files are written with the clock set back.
date --set='-1 hour' >/dev/null
git -c checkout.workers=0 read-tree --reset -u "$tree"
date --set='+1 minute' >/dev/null
touch .git/index

chown -R 1000:1000 .
chmod 755 .
# Nothing that the base has at this path may show through as part of the project.
setfattr -n trusted.overlay.opaque -v y .
write_layer "$root"
