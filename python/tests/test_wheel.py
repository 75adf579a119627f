"""What an installation contains, and installing outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tensorwire as tw
from samples import ROOT

ROUND_TRIP = """
import tensorwire as tw
with tw.Node() as node, tw.connect(node.address) as peer:
    peer.publish({"w": b"abc"})
    print(peer.get(["w"])["w"].tobytes(), tw.get_library())
"""


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.wheel
def test_the_wheel_is_typed_and_needs_nothing_else():
    package, wheel = Path(tw.__file__).parent, importlib.metadata.distribution("tensorwire")
    assert package.is_relative_to(sys.prefix)
    assert Path(tw.get_library()).parent == package
    assert (package / "py.typed").exists()
    assert wheel.version == tw.__version__
    assert "Tag: py3-none-linux_" in wheel.read_text("WHEEL")
    assert all("extra ==" in requirement for requirement in wheel.requires)


@pytest.mark.wheel
def test_the_command_sees_what_python_publishes(node, owner):
    owner.publish({"from python": b"abc"})
    command = Path(sys.executable).with_name("tensorwire")
    assert "from python" in output_of(command, "ls", "--address", node.address)


@pytest.mark.wheel
def test_a_c_program_builds_against_the_wheel(tmp_path):
    source, library = tmp_path / "main.c", Path(tw.get_library())
    source.write_text(
        "#include <stdio.h>\n#include <tensorwire.h>\nint main(void) { puts(tw_version()); }\n"
    )
    flags = f"-I{tw.get_include()}", library, f"-Wl,-rpath,{library.parent}"
    output_of(os.environ.get("CC", "cc"), source, *flags, "-o", tmp_path / "main")
    assert output_of(tmp_path / "main") == tw.__version__ + "\n"


def test_importing_needs_only_the_standard_library():
    source = "import sys; old = {*sys.modules}; import tensorwire; print(*sys.modules.keys() - old)"
    loaded = {name.split(".")[0] for name in output_of(sys.executable, "-c", source).split()}
    assert loaded - sys.stdlib_module_names == {"tensorwire"}


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_pip_installs_the_committed_tree_from_a_git_url(tmp_path):
    output_of(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # Only Rust and the system's own folders are on the path.
    path = os.pathsep.join([str(Path(shutil.which("cargo")).parent), os.defpath])
    environment = os.environ | {"PATH": path, "CARGO_TARGET_DIR": str(tmp_path / "target")}
    output_of(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", cwd=tmp_path, env=environment)
    shutil.rmtree(tmp_path / "target")
    assert output_of(python, "-c", ROUND_TRIP, cwd=tmp_path).startswith(f"b'abc' {tmp_path}/env/")
    assert tw.__version__ in output_of(python.with_name("tensorwire"), "--version")
