"""The `torch.distributed` backend. Most checks are in `distributed_rank.py`."""

import os
import re
import sys
from pathlib import Path

import pytest

from jobs import machines, under
from samples import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

RANK = [sys.executable, Path(__file__).with_name("distributed_rank.py")]


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.full)])
def test_every_operation_gives_torchs_result_or_raises(start, transport):
    checks = "reductions movements messages subgroups functional again mismatch timeout lost_rank"
    job = start(under("torchrun", 3, *RANK, *checks.split()), TENSORWIRE_TRANSPORTS=transport)
    assert job.finish() == ["0 passed", "2 passed"]


def test_the_manuals_commands_train_to_the_same_weights_as_gloo(start, monkeypatch):
    page = (ROOT / "docs/torch-distributed.md").read_text()
    commands = re.findall(r"^torchrun .* (?:gloo|tensorwire)$", page, re.M)
    assert [command.split()[-1] for command in commands] == ["tensorwire", "gloo"]
    monkeypatch.chdir(ROOT)
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    ours, gloo = (start(["sh", "-c", command], **variables).finish() for command in commands)
    assert ours == gloo
    ranks = [re.search(r"loss (\S+) to (\S+), weights (\w+)", line).groups() for line in ours]
    assert (len(ranks), ranks[0][2]) == (2, ranks[1][2])
    assert all(float(last) < float(first) / 2 for first, last, _ in ranks)


def test_ranks_on_two_machines_meet_through_the_store(start):
    with machines(start, 2) as two:
        # The port is in a namespace of this test.
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": two[0].address, "MASTER_PORT": "29500"}
        ranks = [
            start([*machine.enter, *RANK, "messages", "subgroups"], RANK=str(rank), **shared)
            for rank, machine in enumerate(two)
        ]
        assert [rank.finish() for rank in ranks] == [["0 passed"], ["1 passed"]]


@pytest.mark.wheel
def test_torch_finds_the_backend_by_its_entry_point(start):
    """PyTorch 2.13 does not look there by itself. `make test-distributed` has one that does."""
    source = """
import importlib.metadata, sys, torch, torch.distributed as dist
assert "tensorwire" not in sys.modules
if torch.__version__ < (2, 14):
    importlib.metadata.entry_points(group="torch.distributed.backends")["tensorwire"].load()()
dist.init_process_group("tensorwire", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
print(dist.get_backend())
"""
    assert start([sys.executable, "-c", source]).finish() == ["tensorwire"]
