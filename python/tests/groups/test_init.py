"""`tw.init`: its errors, and the node that one of the ranks runs."""

import signal
import time
from pathlib import Path

import pytest

import tensorwire as tw
from jobs import python, slurm, under


def job_sockets():
    lines = Path("/proc/net/unix").read_text().splitlines()
    return {line.rpartition(" ")[2] for line in lines if "@tensorwire-job-" in line}


@pytest.fixture
def start_host(start):
    """Starts a job's first rank, and returns once it runs the node."""

    def start_host(source, size):
        before, host = job_sockets(), start(python(source), **slurm(0, size))
        while not (new := job_sockets() - before):
            assert host.popen.poll() is None, host.popen.stderr.read()
            time.sleep(0.01)
        return host, new

    return start_host


@pytest.fixture
def variables(start, monkeypatch):
    return lambda values: [monkeypatch.setenv(*pair) for pair in values.items()]


def test_without_a_launcher_the_group_has_one_rank_and_its_own_peer(variables):
    with tw.init(transports=["tcp"]) as group:
        assert (group.rank, group.size) == (0, 1)
        group.peer.put({"k": b"stored"})
        assert group.peer.get(["k"]).receipt.transports == ["tcp"]
    with pytest.raises(tw.Closed):
        group.peer.list()


def test_the_peer_and_its_node_outlive_a_dropped_group(variables):
    peer = tw.init().peer
    assert peer.list() == []
    peer.close()


def test_a_missing_address_on_several_machines_names_the_fix(variables):
    variables(slurm(0, 4, machines=2))
    with pytest.raises(tw.Unavailable, match=r"tensorwire serve .* TENSORWIRE_ADDRESS="):
        tw.init(wait=None)


def test_ranks_that_never_come_are_named(variables):
    variables(slurm(1, 3))
    with pytest.raises(tw.Timeout, match=r"\b0\b.*\b2\b"):
        tw.init(wait=0.05)


SUM = """
import numpy as np
with tw.init(wait=60) as group:
    total = np.array([group.rank + 1])
    group.all_reduce(total)
    print(group.rank, group.size, total[0])
"""


@pytest.mark.parametrize(
    "launcher",
    [
        "PMI_RANK={} PMI_SIZE=2",
        "FLUX_TASK_RANK={} FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1",
        "PALS_RANKID={} PMI_SIZE=2 PALS_LOCAL_SIZE=2",
        "MV2_COMM_WORLD_RANK={} MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=2",
    ],
)
def test_ranks_meet_with_the_variables_of(start, launcher):
    settings = [dict(pair.split("=") for pair in launcher.format(r).split()) for r in range(2)]
    ranks = [start(python(SUM), **variables) for variables in settings]
    assert [rank.finish() for rank in ranks] == [["0 2 3"], ["1 2 3"]]


def test_an_unknown_launcher_is_an_error_that_says_what_to_set(variables):
    variables({"PMIX_RANK": "0"})
    with pytest.raises(ValueError, match="PMIX_RANK; set TENSORWIRE_RANK and TENSORWIRE_SIZE"):
        tw.init()
    variables({"TENSORWIRE_RANK": "0", "TENSORWIRE_SIZE": "1"})
    with tw.init() as group:
        assert group.size == 1


def test_bad_variables_and_arguments_are_refused(variables):
    with pytest.raises(TypeError, match="transport"):
        tw.init(transport="tcp")
    with pytest.raises(ValueError, match="wait"):
        tw.init(wait=-1)
    variables({"RANK": "2", "WORLD_SIZE": "2"})
    with pytest.raises(ValueError, match="RANK is 2, but WORLD_SIZE is only 2"):
        tw.init()


@pytest.mark.slow
def test_ctrl_c_interrupts_the_join_and_leaves_nothing(start_host):
    source = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    tw.init(wait=None)
except KeyboardInterrupt:
    print("interrupted")
"""
    host, sockets = start_host(source, 2)
    host.popen.send_signal(signal.SIGINT)
    assert host.finish() == ["interrupted"]
    assert not sockets & job_sockets()


@pytest.mark.slow
def test_a_rank_with_another_token_is_refused(start_host, start):
    host, _ = start_host("tw.init()", 2)
    outsider = start(python("tw.init()"), TENSORWIRE_TOKEN="another", **slurm(1, 2))
    outsider.finish(status=1)
    assert "tensorwire.Unauthorized" in outsider.errors
    assert start(python("tw.init()"), **slurm(1, 2)).finish() == host.finish() == []


@pytest.mark.slow
def test_the_host_keeps_its_store_open_for_a_slower_rank(start_host, start):
    host, sockets = start_host("tw.init().peer.put({'k': b'stored'})", 2)
    source = """
group = tw.init()
try:
    group.barrier()
except tw.PeerLost:
    print(group.peer.get(["k"])["k"].tobytes())
"""
    slower = start(python(source), **slurm(1, 2))
    assert slower.finish() == ["b'stored'"]
    assert (host.finish(), host.errors, slower.errors) == ([], "", "")
    assert not sockets & job_sockets()


@pytest.mark.slow
def test_another_rank_takes_over_the_node_of_one_that_has_ended(start_host, start):
    source = """
import contextlib, time
group = tw.init()
peer, first = group.peer, group.peer.nodes()[0].id
peer.publish({f"from {group.rank}": bytes([group.rank])})
group.barrier()
if group.rank == 0:
    os._exit(0)
while True:
    with contextlib.suppress(tw.Unavailable):
        if peer.nodes()[0].id != first:
            break
    time.sleep(0.01)
(value,) = peer.get([f"from {3 - group.rank}"], wait=60).values()
with peer.group("the rest", rank=group.rank - 1, size=2):
    print(value.tobytes()[0])
"""
    host, _ = start_host(source, 3)
    others = [start(python(source), **slurm(rank, 3)) for rank in (1, 2)]
    assert [rank.finish() for rank in [host, *others]] == [[], ["2"], ["1"]]


@pytest.mark.slow
def test_a_killed_rank_fails_the_others_and_is_named_by_the_launcher(start):
    source = """
group = tw.init()
if group.rank == 1:
    os.kill(os.getpid(), 9)
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    group.barrier()
except tw.PeerLost as error:
    sys.stdout.write(f"{'rank 1' in str(error)}\\n")
"""
    job = start(under("run", 2, *python(source)))
    assert job.finish(status=137) == ["True"]
    assert job.errors == "error: rank 1 was ended by SIGKILL\n"
