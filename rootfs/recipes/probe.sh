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
pip) pip download --no-deps --only-binary :all: --retries 1 six==1.16.0 >&2 ;;
esac
