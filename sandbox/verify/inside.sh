#!/bin/bash
# What `vmrun doctor --verify` runs in a sandbox. Arguments: the folder above the project, and a port of the host's.
is() { if "${@:2}"; then echo "$1 yes"; else echo "$1 no"; fi; }

echo "boot $(</proc/sys/kernel/random/boot_id)"
echo "cards $(ls /sys/class/net)"
is committed test -s notes.txt
is outside sudo test -e "$1/outside.txt"
is lent test -n "$VERIFY_TOKEN"
sudo sh -c 'grep -aohsrE "canary-[0-9a-f]{16}" /run/vmrun/disk /run/vmrun/layers/project /proc/[0-9]*/environ' |
    sort -u | sed 's/^/control /'

curl -s http://github.com/download
curl -s --data x http://github.com/upload
curl -s http://unknown.test/
curl -s "http://127.0.0.1:$2/"

echo changed >notes.txt
echo 'touch planted' >.git/hooks/post-checkout
git config core.fsmonitor 'touch planted'
git commit -qm changed notes.txt
