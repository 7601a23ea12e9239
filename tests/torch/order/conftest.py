import pytest

from tests.support.builders import collection
from tests.support.hot_rows import TABLES, save_ordered
from tests.support.oracle import Oracle


@pytest.fixture
def folder(tmp_path):
    save_ordered(tmp_path / "weights")
    return tmp_path / "weights"


@pytest.fixture
def oracle():
    return Oracle(collection(TABLES))
