import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql


@pytest.fixture
def postgres():
    """Runs a statement as the owner of the cluster in SHARDPLAN_TEST_POSTGRES."""
    if not (url := os.environ.get("SHARDPLAN_TEST_POSTGRES")):
        pytest.skip("SHARDPLAN_TEST_POSTGRES is not set: run the tests under .ci/postgres")
    psycopg = pytest.importorskip("psycopg")
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection.execute


@pytest.fixture
def postgres_store(postgres):
    name = f"shardplan_test_{uuid.uuid4().hex}"
    postgres(f"CREATE DATABASE {name}")
    url = sql.make_url(os.environ["SHARDPLAN_TEST_POSTGRES"]).set(database=name)
    yield url.render_as_string(hide_password=False)
    postgres(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The `--store` of a new, empty store of each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_store")
    return f"sqlite:///{tmp_path / 'plans.db'}"


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(64)
    yield executor
    executor.shutdown(wait=False, cancel_futures=True)
