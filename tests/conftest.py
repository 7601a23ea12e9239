import pytest

from tests.support import CONFIGS
from tests.support.server import Server

pytest.register_assert_rewrite(
    *(f"tests.support.{name}" for name in ("brute_force", "checker", "oracle", "requests"))
)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A live service with no token: `.url`, `.client` (a `Client`) and `.http` (httpx)."""
    topologies = CONFIGS / "topologies"
    with Server(tmp_path_factory.mktemp("server"), "--topologies", topologies) as running:
        yield running
