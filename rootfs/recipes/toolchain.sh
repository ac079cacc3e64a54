#!/bin/bash
# Installs toolchains. Each argument is NAME or NAME@VERSION. Where a version cannot be had, Debian's stands in.

# The user's programs must not take root's variables, except those for certificates.
as_user() { sudo -H -u agent --preserve-env=NPM_CONFIG_GLOBALCONFIG,PIP_CERT "$@" >&2; }

install_rust() {
    install_packages rustup
    as_user rustup default "${1:-stable}" && return
    install_packages cargo rustc rustfmt rust-clippy
    echo "note Rust ${1:-stable} could not be downloaded, so this is Debian's $(rustc --version | cut -d' ' -f2)"
}

# Prints the newest release that a line of .nvmrc stands for.
node_release() {
    curl -fsS https://nodejs.org/dist/index.json | jq -er --arg wanted "${1#v}" '
        first(.[] | select(
            ($wanted | IN("node", "latest", "stable", "current"))
            or (.version + "." | startswith("v" + $wanted + "."))
            or (.lts and ($wanted | IN("lts", "lts/*")))
            or ("lts/\(.lts)" | ascii_downcase) == ($wanted | ascii_downcase))).version'
}

download_node() {
    local release file
    release=$(node_release "$1") && file=node-$release-linux-x64.tar.gz && cd /tmp &&
        curl -fsSO "https://nodejs.org/dist/$release/$file" &&
        curl -fsS "https://nodejs.org/dist/$release/SHASUMS256.txt" | grep " $file\$" | sha256sum --check --quiet >&2 &&
        tar -xzf "$file" --no-same-owner --strip-components=1 -C /usr/local
}

install_node() {
    [[ -z $1 || $(node --version). == "v${1#v}."* ]] || download_node "$1" ||
        echo "note Node $1 could not be downloaded, so this is Debian's $(node --version)"
}

install_go() { install_packages golang-go; }
install_java() { install_packages default-jdk-headless maven; }
install_ruby() { install_packages ruby ruby-dev ruby-bundler; }
install_php() { install_packages php-cli php-curl php-mbstring php-xml composer; }
install_cmake() { install_packages cmake ninja-build; }
install_pnpm() { as_user npm install --global --ignore-scripts --prefix /home/agent/.local "pnpm@${1:-latest}"; }
install_yarn() { as_user npm install --global --ignore-scripts --prefix /home/agent/.local yarn@1; }
install_uv() { as_user pip install --user --break-system-packages uv; }

for wanted; do
    name=${wanted%%@*} version=${wanted#"${wanted%%@*}"}
    echo "step Installing $wanted"
    "install_$name" "${version#@}"
done
