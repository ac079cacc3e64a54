#!/bin/bash
# Functions that make OCI images, for scripts that run as a test's user. The image is built up in ~/oci.
set -o pipefail
layers=() diff_ids=()
mkdir -p ~/oci/blobs/sha256

# Stores standard input, and prints its descriptor with the media type $1.
blob() {
    local sum
    cat >~/oci/next && sum=$(sha256sum <~/oci/next | cut -c-64) && mv ~/oci/next ~/oci/blobs/sha256/"$sum"
    echo "{\"mediaType\": \"application/vnd.oci.image.$1\", \"digest\": \"sha256:$sum\", \"size\": $(wc -c <~/oci/blobs/sha256/"$sum")}"
}

# Adds a layer of what the script $2 makes in an empty folder, owned by the user numbered $1. Other arguments are
# programs of this machine's, which go in with their libraries.
layer() {
    local folder
    folder=$(mktemp -d -p ~)
    (($# < 3)) || { ldd "${@:3}" | grep -oE '/\S+ \(' | tr -d ' (' | sort -u | xargs cp -L --parents -t "$folder" "${@:3}"; }
    (cd "$folder" && bash -ec "$2")
    (cd "$folder" && find . -mindepth 1 ! -path ./home -print0) |
        tar -C "$folder" --owner="$1" --group="$1" --numeric-owner --null --no-recursion -T - -cf ~/oci/layer.tar
    diff_ids+=("sha256:$(sha256sum <~/oci/layer.tar | cut -c-64)")
    layers+=("$(gzip -1 <~/oci/layer.tar | blob layer.v1.tar+gzip)")
}

# A first layer with busybox, which has no C library at all.
busybox_layer() {
    # shellcheck disable=SC2016 # The layer's shell expands it.
    layer 0 'mkdir bin etc; cp /bin/busybox bin/; for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
        echo root:x:0:0::/root:/bin/sh > etc/passwd'
}

# Writes the manifest, with the JSON $1 as the image's configuration.
finish() {
    local config
    config=$(jq -n --argjson config "$1" '{os: "linux", architecture: "amd64", $config, rootfs: {type: "layers", diff_ids: $ARGS.positional}}' \
        --args "${diff_ids[@]}" | blob config.v1+json)
    jq -n --argjson config "$config" '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", $config, layers: $ARGS.positional}' \
        --jsonargs "${layers[@]}" >~/oci/manifest
    echo "{\"schemaVersion\": 2, \"manifests\": [$(blob manifest.v1+json <~/oci/manifest)]}" >~/oci/index.json
    echo '{"imageLayoutVersion": "1.0.0"}' >~/oci/oci-layout
}

oci_archive() { tar -C ~/oci -cf "$1" oci-layout index.json blobs; }

# As `docker save` writes it, under the name $2.
docker_archive() {
    jq --arg name "$2" 'def place: "blobs/" + (.digest | sub(":"; "/")); [{Config: .config | place, RepoTags: [$name], Layers: .layers | map(place)}]' \
        ~/oci/manifest >~/oci/manifest.json
    tar -C ~/oci -czf "$1" manifest.json blobs
}

# Arguments: the port of a `Registry`, the repository and the tag.
push() {
    local root=https://registry.test/v2/$2 file place
    local curl=(curl -fsS --cacert ~/roots.pem --connect-to "::127.0.0.1:$1" -u me:canary-of-the-registry)
    for file in ~/oci/blobs/sha256/*; do
        place=$("${curl[@]}" -X POST -w '%header{location}' "$root/blobs/uploads/")
        "${curl[@]}" -T "$file" "$place&digest=sha256:${file##*/}"
    done
    "${curl[@]}" -T ~/oci/manifest -H 'content-type: application/vnd.oci.image.manifest.v1+json' "$root/manifests/$3"
}
