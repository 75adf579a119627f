"""Each test gets `ranks`, once for each vendor unless it is marked `cuda` or `ascend`."""

import pytest
from forked_ranks import ON_HARDWARE, Ranks
from vendors import Ascend, Cuda


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: only CUDA and NCCL have this")
    config.addinivalue_line("markers", "ascend: only ACL and HCCL have this")
    config.addinivalue_line("markers", "real: must also hold on one real GPU")


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    vendors = [v for v in (Cuda, Ascend) if marked(v.__name__.lower())] or [Cuda, Ascend]
    vendors = [vendor for vendor in vendors if vendor is Cuda or not ON_HARDWARE]
    metafunc.parametrize("ranks", vendors, indirect=True)


@pytest.fixture
def ranks(request, tmp_path):
    ranks = Ranks(request.param, tmp_path)
    yield ranks
    ranks.close()
