"""Builds the library and the command with cargo, and adds them and the headers to the wheel.

TENSORWIRE_PROFILE names the cargo profile; `dev` builds faster and runs slower than `release`.
"""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def cargo_build(root: Path) -> tuple[str, str]:
    """Gives the paths of the shared library and the command."""
    cargo = shutil.which(os.environ.get("CARGO", "cargo"))
    if cargo is None:
        raise RuntimeError("building tensorwire needs Rust, but cargo is not on PATH")
    profile = os.environ.get("TENSORWIRE_PROFILE", "release")
    command = [cargo, "build", "--locked", "--profile", profile]
    command += ["-p", "tensorwire-capi", "-p", "tensorwire-cli"]
    command += ["--message-format", "json-render-diagnostics"]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout
    messages = map(json.loads, output.splitlines())
    files = {Path(file).name: file for message in messages for file in message.get("filenames", ())}
    return files["libtensorwire.so"], files["tensorwire"]


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        library, command = cargo_build(root)
        # The library goes by its soname, so that C programs linked against it find it.
        extras = {
            library: "tensorwire/libtensorwire.so.1",
            str(root / "include"): "tensorwire/include",
        }
        if version == "editable":
            for source, name in extras.items():
                link = root / "python" / name
                link.unlink(missing_ok=True)
                link.symlink_to(source)
        else:
            build_data["force_include"].update(extras)
        build_data["shared_scripts"][command] = "tensorwire"
        build_data["pure_python"] = False
        # Through ctypes, one wheel serves every Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
