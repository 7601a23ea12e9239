import pytest

from tests.support.builders import table_wise
from tests.support.cluster import farm
from tests.support.remote_models import TABLES, check, cluster_of


@pytest.fixture
def cluster(tmp_path):
    """The mixed plan, with nothing started."""
    with cluster_of(tmp_path) as made:
        yield made


@pytest.fixture
def running(cluster):
    """The same, with its three workers."""
    return cluster.start_all()


@pytest.fixture
def one_rank(tmp_path):
    """One table on one remote rank, with nothing started. `check(model)` makes a call."""
    with cluster_of(tmp_path, TABLES[:1], {"whole": table_wise(*farm(0))}) as cluster:
        cluster.check = lambda model: check(model, cluster.oracle, tables=TABLES[:1])
        yield cluster


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """The mixed plan, for tests in which nothing comes to serve."""
    with cluster_of(tmp_path_factory.mktemp("idle")) as made:
        yield made
