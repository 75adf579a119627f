"""Ranks that share one GPU: a real one under `make test-gpu`, and otherwise a simulated one."""

import secrets
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "doubles" / "tests"))


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    from forked_ranks import Ranks
    from gpus import Gpu

    monkeypatch.setenv("TENSORWIRE_TOKEN", secrets.token_hex(16))
    ranks = Ranks(Gpu, tmp_path, one_gpu=True)
    yield ranks
    ranks.close()
