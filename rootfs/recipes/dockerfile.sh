#!/bin/bash
# Builds an image, unpacks it in the folder $1, and prints its configuration. The other arguments are for the build.
set -euo pipefail
root=$1
shift

docker build --progress=plain --tag built "$@" >&2
echo "config $(docker image inspect --format '{{json .Config}}' built | jq -c '{Env, User, Labels: (.Labels // {} | with_entries(select(.key == "devcontainer.metadata")))}')"
docker export "$(docker create built none)" | /run/vmrun/helper unpack-layer "$root"
