import pytest

from tests.support import bucket


@pytest.fixture
def proxy(monkeypatch, tmp_path):
    """All requests of this process, and of those that it starts, go through it."""
    if not bucket.ENDPOINT:
        pytest.skip("needs an S3 server: run the tests under .ci/minio")
    with bucket.proxy() as server:
        cache = {"SHARDPLAN_CACHE_DIR": str(tmp_path / "cache")}
        for name, value in (bucket.variables(server.endpoint) | cache).items():
            monkeypatch.setenv(name, value)
        yield server
        server.fault = None


@pytest.fixture
def url(proxy):
    return bucket.new_url()
