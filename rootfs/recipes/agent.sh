#!/bin/bash
# Makes an agent's layer from its npm package, which is on standard input.
# Arguments: the command's name, and the program's path inside the package.
name=$1
program=$2
root=/run/vmrun/disk/layer

make_folders "$root" "/opt/$name"
make_folders "$root" /usr/local/bin
tar -x -b 256 -B --no-same-owner --strip-components=1 -C "$root/opt/$name"
chmod 755 "$root/opt/$name/$program"
ln -s "/opt/$name/$program" "$root/usr/local/bin/$name"
write_layer "$root"
