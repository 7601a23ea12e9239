import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """torch's threads spin while they wait for one another, which is slow on busy cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
