from multiprocessing import forkserver

import pytest
import torch

import tests.support.cluster  # noqa: F401  # which says what the fork server loads


@pytest.fixture(autouse=True, scope="module")
def _parent_of_forks(request):
    """A process has one fork server, and `shardplan bench` would start it with less loaded."""
    if request.path.parent.name in ("bench", "calibrate"):
        forkserver.ensure_running()


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """`shardplan calibrate` leaves torch a thread for each core, and those spin while they wait."""
    torch.set_num_threads(1)
