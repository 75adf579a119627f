"""The examples and the documentation's first programs run as written."""

import os
import re
import signal
import subprocess
import sys

import pytest

from samples import ROOT, both_transports


def run(*arguments, **variables):
    """Gives the output of a Python program, which checks its own processes' exit statuses."""
    pipe, command = subprocess.PIPE, [sys.executable, *map(str, arguments)]
    environment = os.environ | variables
    with subprocess.Popen(
        command, env=environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, errors
    return output


def first_python_block(page):
    return re.search(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)[1]


def test_the_readmes_example_runs_as_written():
    source = first_python_block("README.md")
    assert run("-c", source) == source.rpartition("# ")[2]
    assert source == (ROOT / "examples/readme.py").read_text()


def test_the_manuals_example_runs_as_written():
    source = first_python_block("docs/python.md")
    assert run("-c", source) == source.rpartition("# ")[2]


@pytest.mark.slow
@both_transports
def test_kv_blocks_move_between_all_tensor_parallel_sizes(transport):
    output = run(ROOT / "examples/kv_reshard.py", TENSORWIRE_TRANSPORTS=transport)
    assert output == "96 requests equal the reference, and every send has ended\n"


@pytest.mark.torch
@pytest.mark.timeout(900)
@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.full)])
class TestWithARealModel:
    def test_a_decoder_generates_the_tokens_of_a_single_process(self, transport):
        output = run(ROOT / "examples/prefill_decode.py", TENSORWIRE_TRANSPORTS=transport)
        assert f"over ['{transport}']" in output
        assert "all 32 tokens equal those of a single process" in output

    def test_every_replica_equals_the_trainer_at_every_step(self, transport):
        output = run(ROOT / "examples/weight_sync.py", TENSORWIRE_TRANSPORTS=transport)
        assert output.count("equal at all 20 steps") == 6


@pytest.mark.torch
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("flag", "low", "high"),
    [("--relay", 1, 2.5), pytest.param("--no-relay", 8, 8.01, marks=pytest.mark.full)],
)
def test_relays_spare_the_publisher(flag, low, high):
    output = run(ROOT / "examples/relay.py", flag)
    assert low <= float(re.search(r"^8 readers .* sent (\S+) times", output)[1]) < high
