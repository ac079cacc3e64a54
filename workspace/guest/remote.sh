#!/bin/bash
# A git remote helper (gitremote-helpers(7)) that has the host talk to the project's remotes, with the user's login.
# Each request is a connection with one line of tab-separated words. The first line back is `ok`, or the refusal.
set -uo pipefail
url=${2:-}

ask() {
    exec 3<>/dev/tcp/127.0.0.53/9418 || return
    (IFS=$'\t' && echo "$*") >&3
    read -r answer <&3
    [[ $answer == ok ]]
}

fail() {
    echo "vmrun: ${answer:-the host does not answer}" >&2
    exit 1
}

# Run by `git fetch-pack` below, in place of `git upload-pack`.
if [[ $1 == --upload-pack ]]; then
    ask upload || fail
    cat <&0 >&3 &
    exec cat <&3
fi

# The remote may have been pointed elsewhere since the start.
if ! ask lends "$url"; then
    exec git "remote-${url%%://*}" "$@"
fi

options=()
is_shallow=$(git rev-parse --is-shallow-repository)
while read -r command first second; do
    case $command in
    capabilities) printf '%s\n' fetch push option object-format '' ;;
    option)
        case $first in
        object-format) name_format=1 && echo ok ;;
        # A new end of history would make the project's saves incomplete, so only a shallow one is ever cut.
        depth) { ! $is_shallow || options+=("--depth=$second"); } && echo ok ;;
        deepen-relative) { ! $is_shallow || [[ $second != true ]] || options+=(--deepen-relative); } && echo ok ;;
        *) echo unsupported ;;
        esac
        ;;
    list)
        ask list "$url" "$first" || fail
        [[ -z ${name_format:-} ]] || echo ":object-format $(git rev-parse --show-object-format)"
        cat <&3 && echo
        ;;
    fetch)
        wanted=("$first")
        while read -r _ first _ && [[ -n $first ]]; do wanted+=("$first"); done
        mapfile -t wanted < <(printf '%s\n' "${wanted[@]}" | sort -u)
        ask fetch "$url" "${#options[@]}" "${wanted[@]}" || fail
        printf '%s\n' "${wanted[@]}" | git -c protocol.version=0 fetch-pack --stdin --quiet --no-progress --thin --include-tag \
            "${options[@]}" --upload-pack="bash $0 --upload-pack" . >/dev/null || exit
        echo
        ;;
    push)
        while [[ -n $first ]]; do
            source=${first%%:*} target=${first#*:} forced=
            [[ $source != +* ]] || source=${source#+} forced=forced
            commit=$([[ -z $source ]] || git rev-parse --verify --quiet "$source^{commit}")
            if ask push "$url" "$target" "$commit" "$forced"; then echo "ok $target"; else echo "error $target vmrun: $answer"; fi
            read -r _ first
        done
        echo
        ;;
    *) exit ;;
    esac
done
