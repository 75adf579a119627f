"""Holds today's header and library to everything that the frozen header declares.

Usage: abi.py INCLUDE_DIR LIBRARY. It prints nothing if all stands. The C compiler is the judge: it
is given today's header, and the frozen declarations as assertions.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Changes that must be noticed, as a pattern in today's header and what replaces it.
BREAKS = [
    (r"#define TW_PEER_LOST 8", "#define TW_PEER_LOST 80"),
    (r"#define TW_DIMS_MAX \d+", "#define TW_DIMS_MAX 2"),
    (r"typedef uint32_t tw_transport;", "typedef uint64_t tw_transport;"),
    (r"(struct tw_peer_options \{\s*size_t struct_size;)", r"\1 uint64_t inserted;"),
    (r"uint32_t readers;", "int32_t readers;"),
    (r"(uint64_t byte_offset;)", r"\1 uint64_t appended;"),
    (r"(tw_op_wait\(struct tw_op op), int64_t", r"\1, uint32_t"),
    (r"\btw_queue_push\(", "tw_queue_add("),
]
# And those that are allowed.
GROWTH = [
    (r"(\} tw_peer_options;)", r"uint64_t appended; \1"),
    (r"#define TW_DIMS_MAX \d+", "#define TW_DIMS_MAX 1000"),
]


def without_comments(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text())


def functions(header: str) -> dict[str, str]:
    found = re.finditer(r"^[\w *]+?\b(tw_\w+)\(.*?\);", header, re.S | re.M)
    return {match[1]: match[0] for match in found}


def facts(frozen: str) -> Iterator[str]:
    for name, value in re.findall(r"^#define (TW_\w+) (.+)", frozen, re.M):
        yield f"{name} {'>=' if name.endswith('_MAX') else '=='} ({value})"
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", frozen, re.S):
        grows = "struct_size" in body
        yield f"sizeof({name}) {'>=' if grows else '=='} sizeof(struct frozen_{name})"
        yield f"_Alignof({name}) == _Alignof(struct frozen_{name})"
        for pointer, plain in re.findall(r"\(\*(\w+)\)\(.*?\);|(\w+);", body):
            field = pointer or plain
            yield f"offsetof({name}, {field}) == offsetof(struct frozen_{name}, {field})"
            yield (
                f"__builtin_types_compatible_p(__typeof__((({name} *)0)->{field}), "
                f"__typeof__(((struct frozen_{name} *)0)->{field}))"
            )


def assertions(frozen: str) -> str:
    """C that compiles only after a header that keeps all of the frozen one."""
    structs = re.findall(r"typedef struct (\w+) \{(.*?)\}", frozen, re.S)
    declared = functions(frozen)
    return "\n".join(
        [
            *(f'_Static_assert(sizeof(&{name}), "it is declared");' for name in declared),
            # C allows these to be repeated only with the same types.
            *re.findall(r"typedef \w+ \w+;", frozen),
            *declared.values(),
            *(f"struct frozen_{name} {{{body}}};" for name, body in structs),
            *(f'_Static_assert({fact}, "{fact}");' for fact in facts(frozen)),
        ]
    )


def complaints(header: str, frozen: str) -> str:
    command = [os.environ.get("CC", "cc"), "-std=c11", "-fsyntax-only", "-xc", "-"]
    source = f"{header}\n{assertions(frozen)}\n"
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    return (compiled.stderr or "the compiler failed") if compiled.returncode else ""


def main(include_dir: str, library: str) -> str | None:
    frozen = without_comments(Path(__file__).with_name("tensorwire.h"))
    header = without_comments(Path(include_dir, "tensorwire.h"))
    if found := complaints(header, frozen):
        return found
    exported = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    if missing := functions(frozen).keys() - set(exported):
        return f"the library no longer exports {sorted(missing)}"
    for pattern, replacement in BREAKS + GROWTH:
        changed, count = re.subn(pattern, replacement, header, count=1)
        if count == 0 or bool(complaints(changed, frozen)) != ((pattern, replacement) in BREAKS):
            return f"this check misjudges {pattern!r} becoming {replacement!r}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
