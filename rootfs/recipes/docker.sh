#!/bin/bash
# Makes Docker's layer. Its packages are only unpacked, since init does what their scripts and services would.
root=/run/vmrun/disk/layer

install_packages --download-only docker.io docker-cli docker-buildx docker-compose iptables
mkdir "$root"
find /var/cache/apt/archives -name '*.deb' -print0 | xargs -0 -P "$(nproc)" -I {} dpkg-deb --extract {} "$root"
write_layer "$root"
