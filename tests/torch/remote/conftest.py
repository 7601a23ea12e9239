import pytest

from tests.support.cluster import NO_DNS
from tests.support.remote_models import cluster_of


@pytest.fixture(scope="module", autouse=True)
def _environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(*NO_DNS)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture
def cluster(tmp_path):
    """The mixed plan, with nothing started."""
    with cluster_of(tmp_path) as made:
        yield made


@pytest.fixture
def running(cluster):
    """The same, with its three workers."""
    return cluster.start_all()


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """The mixed plan, for tests in which nothing comes to serve."""
    with cluster_of(tmp_path_factory.mktemp("idle")) as made:
        yield made
