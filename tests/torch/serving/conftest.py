import pytest

from shardplan_torch import save_weights
from tests.support.builders import collection
from tests.support.oracle import Oracle
from tests.support.remote_models import TABLES


@pytest.fixture
def folder(tmp_path):
    save_weights(collection(TABLES), tmp_path / "weights")
    return tmp_path / "weights"


@pytest.fixture
def oracle():
    return Oracle(collection(TABLES))
