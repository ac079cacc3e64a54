#!/bin/bash
# Fetches one small, fixed package with the client $1, so that the gateway sees which hosts that takes.
# Nothing of the package is run.
set -euo pipefail
cd "$(mktemp -d)"
case $1 in
npm)
    npm config get registry
    # Its default, for when the user's mirror will not give us an agent.
    npm config get registry --globalconfig=/none
    npm pack --ignore-scripts --fetch-retries=1 --fetch-retry-mintimeout=1000 is-number@7.0.0 >&2
    ;;
yarn)
    # Yarn reaches npm's registry under a name of its own, which lock files then hold.
    npm pack --ignore-scripts --fetch-retries=1 --fetch-retry-mintimeout=1000 yarn@1.22.22 >&2
    tar -xf yarn-*.tgz
    registry=$(NPM_CONFIG_GLOBALCONFIG=/none node package/bin/yarn.js config get registry)
    echo "$registry"
    ;;
cargo)
    # Cargo and its libraries, without the compiler, which is twenty times their size and is only asked its version.
    apt-get download -q cargo >&2
    needs=$(dpkg-deb --field cargo_*.deb Depends | tr , '\n' | grep -E '^ *lib' | paste -sd,)
    apt-get satisfy -s --no-install-recommends "$needs" | awk '$1 == "Inst" { print $2 }' | xargs -r apt-get download -q >&2
    for package in *.deb; do dpkg-deb --extract "$package" root; done
    printf '#!/bin/sh\nprintf "rustc 1.85.0\\nhost: x86_64-unknown-linux-gnu\\nrelease: 1.85.0\\n"\n' >rustc
    chmod +x rustc
    LD_LIBRARY_PATH=root/usr/lib/x86_64-linux-gnu RUSTC=$PWD/rustc CARGO_NET_RETRY=1 root/usr/bin/cargo info --registry crates-io itoa@1.0.0 >&2
    ;;
pip) pip download --no-deps --only-binary :all: --retries 1 six==1.16.0 >&2 ;;
esac
