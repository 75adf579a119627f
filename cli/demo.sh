#!/usr/bin/env bash
# Moves a generated checkpoint between two processes over each transport, through a private node.
# Usage: demo.sh PATH-TO-TENSORWIRE
set -euo pipefail

binary=$(realpath "$1")
folder=$(mktemp -d)
servers=()
finish() {
    for pid in "${servers[@]}"; do
        kill "$pid" && wait "$pid"
    done
    rm -rf "$folder"
}
trap finish EXIT
cd "$folder"

run() {
    echo "\$ tensorwire $*"
    "$binary" "$@"
}

# Starts a server, and returns with its first line in $ready.
start() {
    echo "\$ tensorwire $* &"
    mkfifo ready
    "$binary" "$@" >ready &
    servers=($! "${servers[@]}")
    read -r ready <ready
    rm ready
    echo "$ready"
}

header='{"__metadata__":{"format":"pt"},
"embed.weight":{"dtype":"BF16","shape":[32768,1024],"data_offsets":[0,67108864]},
"layer.0.weight":{"dtype":"F32","shape":[2048,1024],"data_offsets":[67108864,75497472]},
"layer.0.bias":{"dtype":"F32","shape":[2048],"data_offsets":[75497472,75505664]}}'
{
    # The header's length, 512, as eight little-endian bytes; then the header, padded to that.
    printf '\0\2\0\0\0\0\0\0%-512s' "$header"
    head -c 75505664 /dev/urandom
} >model.safetensors

unset "${!TENSORWIRE_@}"
TENSORWIRE_TOKEN=$(head -c 18 /dev/urandom | base64)
export TENSORWIRE_TOKEN
start serve --listen 127.0.0.1:0
export TENSORWIRE_ADDRESS=${ready#listening on }

start publish model.safetensors --prefix m/
run ls m/
for transport in shm tcp; do
    run fetch m/ -o "over-$transport.safetensors" --transports "$transport"
    cmp model.safetensors "over-$transport.safetensors"
done
echo "Both copies are byte-identical to the original."
