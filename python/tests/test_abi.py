"""The ctypes declarations against `include/tensorwire.h`."""

import ctypes
import os
import re
import subprocess

import pytest

import tensorwire as tw
from samples import ROOT
from tensorwire import _abi, _errors

HEADER = re.sub(r"//.*", "", (ROOT / "include" / "tensorwire.h").read_text())
BODIES = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.S))
STRUCTS = {name: value for name, value in vars(_abi).items() if name.startswith("tw_")}
SCALARS = {
    "void": None,
    "char": ctypes.c_char,
    "int": ctypes.c_int,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    **{f"{u}int{n}_t": getattr(ctypes, f"c_{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)},
}
SCALARS |= {new: SCALARS[old] for old, new in re.findall(r"typedef (\w+) (\w+);", HEADER)}
HANDLES = {name for name, body in BODIES.items() if body.split() == ["uint64_t", "id;"]}


def spellings(c_type):
    """The ctypes types that may stand for a C type."""
    base = re.sub(r"\b(const|struct)\b|\*", " ", c_type).strip()
    plain = ctypes.c_uint64 if base in HANDLES else (SCALARS | STRUCTS)[base]
    match base, c_type.count("*"):
        case _, 0:
            return [plain]
        case "void", 1:
            return [ctypes.c_void_p, ctypes.c_char_p]
        case "char", 1:
            return [ctypes.c_char_p]
        case "char", 2:
            return [ctypes.POINTER(ctypes.c_char_p)]
        case _, 1:
            return [ctypes.POINTER(plain)]
        case _, 2:
            return [ctypes.POINTER(ctypes.c_void_p)]


def split(declaration):
    return re.fullmatch(r"(.*?)(\w+)", declaration.strip(), re.S).groups()


@pytest.mark.parametrize("name", vars(_abi.lib))
def test_a_function_has_the_headers_signature(name):
    result, parameters = re.search(rf"^([\w *]+?)\b{name}\((.*?)\);", HEADER, re.S | re.M).groups()
    declared = [] if parameters == "void" else [split(p)[0] for p in parameters.split(",")]
    function = getattr(_abi.lib, name)
    for ours, theirs in zip(
        [function.restype, *function.argtypes], [result, *declared], strict=True
    ):
        assert ours in spellings(theirs), theirs


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_has_the_headers_fields(name):
    declarations = BODIES[name].split(";")[:-1]
    for (field, ours), declaration in zip(STRUCTS[name]._fields_, declarations, strict=True):
        if field == "deleter":
            assert "void (*deleter)(struct" in declaration
        else:
            theirs, their_field = split(declaration)
            assert field == their_field
            assert ours in spellings(theirs), field


def test_the_c_compiler_agrees_on_sizes_offsets_and_constants():
    facts = {name: value for name, value in vars(_abi).items() if name.startswith("TW_")}
    for name, struct in STRUCTS.items():
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        facts |= {f"offsetof({name}, {f})": getattr(struct, f).offset for f, _ in struct._fields_}
    source = "#include <tensorwire.h>\n" + "".join(
        f'_Static_assert({fact} == {value}u, "{fact}");\n' for fact, value in facts.items()
    )
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


def test_every_error_status_has_its_exception():
    status_name = ctypes.CDLL(tw.get_library()).tw_status_name
    status_name.restype = ctypes.c_char_p
    exceptions = {"TW_INVALID_HANDLE": "Closed", "TW_INTERNAL": "Error"}
    names = {status: status_name(status).decode() for status in range(2, 100)}
    known = {status: name for status, name in names.items() if name != "unknown"}
    assert known.keys() >= _errors.CLASSES.keys()
    for status, name in known.items():
        expected = exceptions.get(name, name[3:].title().replace("_", ""))
        assert type(_errors.error_of(status, b"")) is getattr(tw, expected)
