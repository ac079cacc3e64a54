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

git -c checkout.workers=0 read-tree --reset -u "$tree"
# Across mounts, git knows a file only by its size and its second. So each gets a second of its own, or one that was
# moved over another would go unseen. All are in the past, because git rereads a file that is as new as the index.
git ls-files -z | perl -0ne 'chomp; -l or utime(($^T - 3600 - $.) x 2, $_)'
git update-index -q --refresh

chown -R 1000:1000 .
chmod 755 .
# Nothing that the base has at this path may show through as part of the project.
setfattr -n trusted.overlay.opaque -v y .
write_layer "$root"
