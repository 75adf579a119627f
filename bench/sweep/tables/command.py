"""The command on a model folder, against `cp` with a flush. Starting a process is on the clock."""

import filecmp
import json
import os
import random
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter_ns

from bench.sweep.contest import Entrant, Table, Times
from bench.sweep.setup import Setup, running
from bench.sweep.shapes import KIB, MIB, Shape
from bench.worker import TIMEOUT_S, WorkerError

VERBS = ("publish", "put", "fetch")
PREFIX = "model/"
SMOKE_BYTES = 256 * KIB


def files_of(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def shapes(setup: Setup, _seed: int) -> list[Shape]:
    sizes = [(setup.model / name).stat().st_size for name in files_of(setup.model)]
    if not (len_bytes := SMOKE_BYTES if setup.is_smoke else sum(sizes)):
        setup.skipped["the command's table"] = f"there is no model in {setup.model}"
        return []
    return [Shape("model-1", "model", 1, len_bytes)]


def tiny_model(folder: Path) -> Path:
    tensor = {"dtype": "U8", "shape": [SMOKE_BYTES], "data_offsets": [0, SMOKE_BYTES]}
    header = json.dumps({"weight": tensor}).encode()
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    contents = len(header).to_bytes(8, "little") + header + random.randbytes(SMOKE_BYTES)
    (folder / "model.safetensors").write_bytes(contents)
    return folder


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Gives its time."""
    environment, start_ns = {**os.environ, **variables}, perf_counter_ns()
    ended = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    if ended.returncode:
        raise WorkerError(f"{shlex.join(command)} exited with {ended.returncode}: {ended.stderr}")
    return perf_counter_ns() - start_ns


def check_and_remove(copy: Path, model: Path) -> None:
    names = files_of(model)
    if files_of(copy) != names:
        raise WorkerError(f"the copy of {model} has other files: {files_of(copy)}")
    filecmp.clear_cache()
    if wrong := [str(n) for n in names if not filecmp.cmp(model / n, copy / n, shallow=False)]:
        raise WorkerError(f"wrong bytes in the copy of {', '.join(wrong)}")
    shutil.rmtree(copy)
    # Otherwise the next flush would pay for this removal.
    run(["sync", "--file-system", str(copy.parent)], {})


def entrants(setup: Setup, path: str, len_bytes: int, held: ExitStack) -> list[Entrant]:
    # Beside the workers, since the usual temporary folder may be in memory.
    scratch = Path(held.enter_context(tempfile.TemporaryDirectory(dir=setup.workers)))
    model = tiny_model(scratch / "model") if setup.is_smoke else setup.model
    copy, program = scratch / "copy", setup.command
    variables = held.enter_context(setup.node(path, 2 * len_bytes // MIB + 64))

    def fetch() -> int:
        time_ns = run([program, "fetch", PREFIX, f"--output={copy}"], variables)
        check_and_remove(copy, model)
        return time_ns

    def ours(_shape: Shape) -> Times:
        source, start_ns = [str(model), f"--prefix={PREFIX}"], perf_counter_ns()
        with running([program, "publish", *source], variables, "published"):
            times = {"publish": perf_counter_ns() - start_ns, "fetch": fetch()}
        times["put"] = run([program, "put", *source], variables)
        fetch()
        run([program, "rm", "--prefix", PREFIX], variables)
        return times

    def cp(_shape: Shape) -> Times:
        flushed = [*(str(copy / name) for name in files_of(model)), str(copy)]
        # A clone, where the file system makes one, would move no bytes.
        time_ns = run(["cp", "-RL", "--reflink=never", str(model), str(copy)], {})
        time_ns += run(["sync", *flushed], {})
        check_and_remove(copy, model)
        return dict.fromkeys(VERBS, time_ns)

    # The first reader of the model would otherwise bring it into the page cache for the others.
    cp(Shape("", "model", 1, len_bytes))
    return [Entrant("", True, ours), *([Entrant("cp", False, cp)] if setup.has_peers else [])]


TABLE = Table(
    "command", "command", "The command, against `cp` with a flush", (), shapes, entrants, rounds=3
)
