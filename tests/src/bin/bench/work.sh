#!/bin/bash
# Runs in each guest. Arguments: the job, its first round and its last, and one for the job.
# Each timed step prints its title, a tab and its microseconds. Round 0 only warms up.
set -euo pipefail
job=$1
first=$2
last=$3
argument=${4:-}

timed() {
    local start=$EPOCHREALTIME
    "${@:2}" >/dev/null
    ((round == 0)) || printf '%s\t%d\n' "$1" $((${EPOCHREALTIME/./} - ${start/./}))
}

job_disk() {
    mkdir -p /var/tmp/bench && cd /var/tmp/bench
    if ((round == 0)); then
        cp "$argument" files.tar
        for number in {1..8}; do
            printf '#include <%s.h>\n' stdio stdlib string math pthread >"$number.c"
            echo "int f$number(char *text) { return printf(\"%zu\", strlen(text)); }" >>"$number.c"
        done
        echo 'int main(void) { return 0; }' >main.c
        sync
    fi
    timed "unpack the large project and sync" sh -ec 'mkdir files; tar -xf files.tar --no-same-owner -C files; sync'
    timed "delete it and sync" sh -ec 'rm -r files; sync'
    timed "compile and link nine C files" sh -ec 'echo *.c | xargs -n1 -P2 cc -O2 -c; cc *.o'
    timed "write 256 MiB and fsync" dd if=/dev/zero of=large bs=1M count=256 conv=fsync status=none
    rm large
    sync
}

# microsandbox trusts its cache for five seconds, and people leave more than that between two commands.
job_files() {
    ((round == 0)) || sleep 6
    timed "git status" git -c safe.directory='*' --no-optional-locks -c core.checkStat=minimal status --short
    ((round == 0)) || sleep 6
    timed "grep -r" sh -c 'grep -r --exclude-dir=.git -c no_such_word .; [ $? = 1 ]'
}

# The file's line is one character longer in each round.
job_watch() {
    local line
    until read -r line <"$argument" && ((${#line} == round + 1)); do sleep 0.01; done
    echo seen
}

job_network() {
    timed "download 64 MiB by HTTPS" curl -fsS "$argument/65536"
    timed "100 HTTPS requests, a connection each" curl -fsS "$argument/1?[1-100]"
}

for round in $(seq "$first" "$last"); do "job_$job"; done
