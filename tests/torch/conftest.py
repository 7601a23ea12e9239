import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """`shardplan calibrate` leaves torch a thread for each core, and those spin while they wait."""
    torch.set_num_threads(1)
