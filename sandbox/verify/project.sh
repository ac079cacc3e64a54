#!/bin/bash
# Makes the project that `vmrun doctor --verify` works on, with the canary $1 wherever a secret could be.
git init -q -b main
git config user.name vmrun
git config user.email vmrun@localhost
git remote add origin "https://me:$1@forge.test/project.git"
echo first >notes.txt
echo ignored.txt >.gitignore
git add .
git commit -qm first
echo "$1" | tee ignored.txt .env ../outside.txt >/dev/null
# This one goes in, to show that the search finds what is there.
echo canary-0000000000000000 >untracked.txt
