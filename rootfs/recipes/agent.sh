#!/bin/bash
# Makes an agent's layer from a tar archive on standard input, whose files are all in one folder.
# Arguments: the agent's name, then for each command its name and its program's path inside that folder.
folder=/opt/$1
root=/run/vmrun/disk/layer
shift

make_folders "$root" "$folder"
make_folders "$root" /usr/local/bin
tar -x -b 256 -B --no-same-owner --strip-components=1 -C "$root$folder"
chmod -R a+rX "$root$folder"
while (($# > 0)); do
    chmod 755 "$root$folder/$2"
    ln -s "$folder/$2" "$root/usr/local/bin/$1"
    shift 2
done
write_layer "$root"
