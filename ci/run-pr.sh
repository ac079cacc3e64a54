#!/bin/bash
# Runs a pull request under a CI scheduler, from a checkout of the branch that it is meant for.
#
#   ci/run-pr.sh PULL_REQUEST COMMAND_LINE [OPTION...]
#
# VMRUN_CACHE names a folder that may be saved, restored and shared by jobs. Nothing that the pull request touches
# goes there. The rest is in a folder of this job's own, which is removed.
set -euo pipefail
pull_request=${1:?name a pull request} command_line=${2:?give a command line}
state=$(mktemp -d)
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
