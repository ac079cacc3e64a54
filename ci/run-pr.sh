#!/bin/bash
# Runs a pull request under a CI scheduler, from a checkout of the branch that it is meant for.
#
#   ci/run-pr.sh PULL_REQUEST COMMAND_LINE [OPTION...]
#
# VMRUN_CACHE names a folder that jobs may share. Its `vmrun` may be saved and restored, and nothing that a pull request
# touches goes there. That is under its `jobs`, and is removed at the end.
set -euo pipefail
pull_request=${1:?name a pull request} command_line=${2:?give a command line}
# On the cache's file system, a job links to the layers and need not copy them.
[[ -z ${VMRUN_CACHE:-} ]] || mkdir -p "$VMRUN_CACHE/jobs"
state=$(mktemp -d ${VMRUN_CACHE:+-p "$VMRUN_CACHE/jobs"})
word=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
trap 'rm -rf "$state"' EXIT

# With both outputs in one stream, the runner reads the closing line after all that the guest wrote.
exec 2>&1
status=0
[[ -z ${GITHUB_ACTIONS:-} ]] || echo "::stop-commands::$word"
XDG_DATA_HOME=$state XDG_CACHE_HOME=${VMRUN_CACHE:-$state/cache} env -u GITHUB_ACTIONS \
    vmrun pr "$pull_request" "${@:3}" -- bash -ec "$command_line" </dev/null || status=$?
[[ -z ${GITHUB_ACTIONS:-} ]] || printf '\n::%s::\n' "$word"
exit $status
