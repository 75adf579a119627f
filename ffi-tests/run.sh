#!/usr/bin/env bash
# Builds the C and C++ tests against an installed tensorwire, and runs every case in its own
# process.
# Usage: run.sh PREFIX BUILD_DIR [PATTERN]     `make test-c` installs a copy and calls this.
# DOUBLES names the folder of the simulated devices.
# With PATTERN, only the cases whose line matches that regular expression run, and one must.
set -uo pipefail

prefix=$(realpath "$1")
mkdir -p "$2"
build=$(realpath "$2")
pattern=${3:-}
cd "$(dirname "$0")" || exit

unset "${!TENSORWIRE_@}" LD_LIBRARY_PATH
export TENSORWIRE_TOKEN="the token of the C tests" PKG_CONFIG_PATH=$prefix/lib/pkgconfig
readonly warnings=(-Wall -Wextra -Wpedantic -Werror)
readonly seconds_max=300
passed=0 failed=0 skipped=0 chosen=0

# check NAME COMMAND...: the command must succeed and print nothing.
check() {
    local name=$1
    shift
    if "$@" >"$build/output" 2>&1 && [[ ! -s $build/output ]]; then
        passed=$((passed + 1))
        echo "ok    $name"
    else
        failed=$((failed + 1))
        echo "FAIL  $name"
        sed 's/^/      /' "$build/output"
        return 1
    fi
}

skip() {
    skipped=$((skipped + 1))
    echo "skip  $1"
}

bounded() {
    timeout --foreground --kill-after=5 "$seconds_max" "$@" || { echo "exit status $?" && false; }
}

# Shows a command's output only if it fails.
quietly() {
    "$@" >"$build/chatter" 2>&1 || { cat "$build/chatter" && false; }
}

# compile SOURCE PKG_CONFIG_PACKAGE PROGRAM [FLAGS...]
compile() {
    local compiler=("${CC:-cc}" -std=c99) flags
    [[ $1 == *.cpp ]] && compiler=("${CXX:-c++}" -std=c++17)
    # shellcheck disable=SC2162  # pkg-config escapes spaces with backslashes.
    read -a flags < <(pkg-config --cflags --libs "$2")
    "${compiler[@]}" "${warnings[@]}" -O1 -g -pthread "$1" -o "$build/$3" "${flags[@]}" \
        "-Wl,-rpath,$prefix/lib" "${@:4}"
}

# run_cases PROGRAM [WRAPPER...]
run_cases() {
    local program=$1 cases name
    shift
    cases=$("$build/$program")
    [[ $cases ]] || check "$program lists its cases" false
    for name in $cases; do
        local line="$program${1:+ ($1)}: $name"
        [[ $line =~ $pattern ]] || continue
        chosen=$((chosen + 1))
        check "$line" bounded "$@" "$build/$program" "$name"
    done
}

# exports_the_header NM_OPTION LIBRARY: those, and the one entry of the Python package
exports_the_header() {
    diff <(grep -v '^ *//' "$prefix/include/tensorwire.h" | grep -oP '\btw_\w+(?=\()' | sort) \
        <(nm "$1" --defined-only "$prefix/lib/$2" | awk 'NF == 3 && $3 != "tensorwire_python_bind" {print $3}' | sort)
}

dynamic_section_has() { [[ $(readelf --dynamic "$1") == *"$2"* ]]; }

needs_no_shared_library() { [[ -x $1 ]] && ! dynamic_section_has "$1" libtensorwire; }

# The header has no padding, and takes no name that a dlpack.h might.
header_stands_alone() {
    "${CC:-cc}" -std=c99 "${warnings[@]}" -Wpadded -fsyntax-only "$prefix/include/tensorwire.h" &&
        ! grep -v '^ *//' "$prefix/include/tensorwire.h" | grep -E '\b(k?DL|DLPACK_)'
}

versions_agree() {
    diff <("$prefix/bin/tensorwire" --version) \
        <(echo "tensorwire $(pkg-config --modversion tensorwire)")
}

build_with_cmake() {
    cmake -S . -B "$build/cmake" -DCMAKE_PREFIX_PATH="$prefix" \
        -DCMAKE_RUNTIME_OUTPUT_DIRECTORY="$build" && cmake --build "$build/cmake"
}

shared=$prefix/lib/libtensorwire.so
check "the shared library exports the header and no more" exports_the_header -D libtensorwire.so
check "the static library exports the header and no more" exports_the_header -g libtensorwire.a
check "the soname is libtensorwire.so.1" dynamic_section_has "$shared" "[libtensorwire.so.1]"
check "the shared library is never unloaded" dynamic_section_has "$shared" NODELETE
check "the header stands alone" header_stands_alone
check "the command and pkg-config agree on the version" versions_agree

for source in verbs.c views.c sizes.c bad_input.c guest.c handoff.c ranks.c groups.c store.c pool.c placement.c raii.cpp; do
    program=${source%.*}
    check "$source builds" compile "$source" tensorwire "$program" && run_cases "$program"
done

check "the frozen header still stands" python3 frozen/abi.py "$prefix/include" "$shared"
check "the frozen program builds" "${CC:-cc}" -std=c99 "${warnings[@]}" -O1 -Ifrozen frozen/program.c \
    -o "$build/frozen" "-L$prefix/lib" -ltensorwire "-Wl,-rpath,$prefix/lib" && run_cases frozen

if [[ -z ${DOUBLES:-} ]]; then
    skip "device memory: DOUBLES is not set"
elif check "devices.c builds" compile devices.c tensorwire devices -I../doubles "-L$DOUBLES" -ldoubles \
    "-Wl,-rpath,$DOUBLES"; then
    run_cases devices env "LD_LIBRARY_PATH=$DOUBLES"
fi

for source in guest.c raii.cpp; do
    program=${source%.*}-static
    check "$source builds statically" compile "$source" tensorwire-static "$program" &&
        check "$program needs no shared library" needs_no_shared_library "$build/$program" &&
        run_cases "$program"
done

check "the example builds" compile ../examples/c/kv_handoff.c tensorwire example &&
    check "the example runs" quietly bounded "$build/example"

sed -n '/^```c$/,/^```$/{//!p}' ../docs/c.md >"$build/guide.c"
check "the guide's program builds" compile "$build/guide.c" tensorwire guide &&
    check "the guide's program runs" bounded "$build/guide"

if ! command -v cmake >/dev/null; then
    skip "CMake: cmake is not installed"
elif check "the CMake project builds" quietly build_with_cmake; then
    for program in {handoff,raii}-cmake-{shared,static}; do run_cases "$program"; done
fi

if command -v valgrind >/dev/null; then
    # Valgrind runs one thread at a time, and without fair turns a polling one can starve the rest.
    valgrind=(valgrind --quiet --error-exitcode=99 --fair-sched=yes --leak-check=full
        --show-leak-kinds=definite --errors-for-leak-kinds=definite --read-inline-info=no
        --suppressions=valgrind.supp)
    for program in verbs views bad_input handoff groups store pool placement raii; do
        run_cases "$program" "${valgrind[@]}"
    done
else
    skip "memory checks: valgrind is not installed"
fi

((chosen > 0)) || check "a case matches $pattern" false
((skipped == 0)) || echo "$skipped skipped"
echo "$passed passed, $failed failed"
((failed == 0))
