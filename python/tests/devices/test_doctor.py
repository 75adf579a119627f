"""`tensorwire doctor` on the simulated devices."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import doubles
from tensorwire import _abi

pytestmark = pytest.mark.slow


def doctor(node, **settings):
    """The command is beside the library in a build, and beside Python in an installation."""
    folders = Path(_abi.LIBRARY).parent, Path(sys.executable).parent
    program = next(path for folder in folders if (path := folder / "tensorwire").is_file())
    command = [program, "doctor", "--json", "--address", node.address]
    with doubles.Machine(**settings) as machine:
        report = json.loads(subprocess.check_output(command, env=machine.env()))
    return {finding["name"]: finding for finding in report["devices"] + report["transports"]}


def test_doctor_shows_the_devices_and_tests_their_transports(node):
    findings = doctor(node)
    for name, words in [
        ("cuda", "8 devices"),
        ("npu", "8 devices"),
        ("cuda_ipc", "from cuda:0 to cuda:0"),
        ("nccl", "from cuda:1 to cuda:0"),
        ("hccl", "from npu:1 to npu:0"),
    ]:
        assert findings[name]["usable"], findings[name]
        assert words in findings[name]["detail"]


def test_doctor_explains_an_old_driver_and_a_lone_device(node):
    findings = doctor(node, DOUBLES_DEVICES=1, DOUBLES_CUDA_VERSION=11080)
    for name in "cuda", "cuda_ipc":
        assert not findings[name]["usable"]
        assert "11.8" in findings[name]["detail"]
    assert "two devices" in findings["hccl"]["detail"]
