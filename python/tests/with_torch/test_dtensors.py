"""`DTensor`s and process groups. The checks are in `dtensor_rank.py`."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


def test_dtensors_count_as_their_shards_and_groups_agree(script, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    program, rendezvous = (
        str(Path(__file__).with_name("dtensor_rank.py")),
        (tmp_path / "m").as_uri(),
    )
    source = "import runpy; sys.argv += address, {!r}, {}; runpy.run_path({!r})"
    ranks = [script(source.format(rendezvous, rank, program)) for rank in range(4)]
    assert [rank.finish() for rank in ranks] == ["passed\n"] * 4
