#!/usr/bin/env bash
# Installs what cargo has built. `make install` runs it from the repository's root.
# Usage: install.sh BUILD_DIR PREFIX [DESTDIR]
set -euo pipefail

build=$1
# shellcheck disable=SC2088  # The quoted tilde is matched, because no shell has expanded it.
case $2 in
    "~/"*) prefix=$HOME/${2#"~/"} ;;
    *) prefix=$2 ;;
esac
prefix=$(realpath --canonicalize-missing --no-symlinks "$prefix")
root=${3:-}$prefix
version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' Cargo.toml)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Cargo's archive exports all of Rust's standard library, which clashes with any other Rust library
# in the program. Joining its members into one object lets everything but tw_* become local.
mapfile -t roots < <(nm -D --defined-only "$build/libtensorwire.so" | awk '{print "--undefined=" $3}')
"${LD:-ld}" --relocatable --gc-sections --force-group-allocation "${roots[@]}" \
    "$build/libtensorwire.a" -o "$work/tensorwire.o"
"${OBJCOPY:-objcopy}" --wildcard --keep-global-symbol='tw_*' --remove-section=.llvmbc \
    --remove-section=.llvmcmd --strip-debug "$work/tensorwire.o"
"${AR:-ar}" rcsD "$work/libtensorwire.a" "$work/tensorwire.o"

for template in packaging/*.in; do
    text=$(<"$template")
    text=${text//@VERSION@/"$version"}
    printf '%s\n' "${text//@PREFIX@/"${prefix// /\\ }"}" >"$work/$(basename "$template" .in)"
done

install -D -m 755 -t "$root/bin" "$build/tensorwire"
install -D -m 644 -t "$root/include" include/tensorwire.h include/tensorwire.hpp
install -D -m 644 -t "$root/lib" "$work/libtensorwire.a"
install -m 755 "$build/libtensorwire.so" "$root/lib/libtensorwire.so.1"
ln -sf libtensorwire.so.1 "$root/lib/libtensorwire.so"
install -D -m 644 -t "$root/lib/pkgconfig" "$work"/*.pc
install -D -m 644 -t "$root/lib/cmake/tensorwire" packaging/*.cmake "$work"/*.cmake
install -D -m 644 -t "$root/share/doc/tensorwire" LICENSE
echo "installed tensorwire $version in $root"
