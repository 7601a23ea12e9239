import os
from unittest import mock

import pytest

from tests.support.cluster import WORKER_ENVIRONMENT
from tests.support.remote_models import cluster_of


@pytest.fixture(scope="module", autouse=True)
def _environment():
    with mock.patch.dict(os.environ, WORKER_ENVIRONMENT):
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
