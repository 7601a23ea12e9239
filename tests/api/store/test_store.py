"""Plans last. Each test with a `store` runs on SQLite and on PostgreSQL."""

import contextlib
import itertools
import json
import shutil
import socket
import threading
from pathlib import Path

import httpx
import psutil
import pytest
import sqlalchemy as sql

import shardplan
from shardplan import InvalidRequestError, ServiceError
from shardplan_api._planning import jobs
from shardplan_api._planning.fingerprint import planner_fingerprint
from shardplan_api._store import tables
from shardplan_api._store.store import Store
from shardplan_api._store.stored import StoredFleet, StoredPlan
from tests.support.processes import as_program, wait_for
from tests.support.server import Server
from tests.support.server_processes import has_ended, suspend_searcher, wait_for_searches
from tests.support.server_requests import code_of, fleet_request, post, request

RELEASES = Path(__file__).parents[2] / "release"


def _execute(store, statement):
    url = store.replace("postgresql://", "postgresql+psycopg://")
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


def _listed(server, limit):
    parameters = {"limit": limit}
    while parameters.get("before", True):
        page = server.http.get("/v1/plans", params=parameters).json()
        assert 0 < len(page["plans"]) <= limit
        yield from page["plans"]
        parameters["before"] = page["next"]


def test_kill_9_under_load_loses_no_plan_that_was_returned(store, tmp_path, threads):
    returned, sizes = {}, itertools.count(1)

    def launch(server):
        with contextlib.suppress(httpx.TransportError):
            for rows in sizes:
                returned[rows] = post(server, rows).raise_for_status().text

    with Server(tmp_path, "--store", store, "--workers", 1) as server:
        launchers = [threads.submit(launch, server) for _ in range(4)]
        wait_for(lambda: len(returned) >= 12)
        workers = psutil.Process(server.process.pid).children()
        server.process.kill()
        for launcher in launchers:
            launcher.result()
        wait_for(lambda: all(map(has_ended, workers)))

    with Server(tmp_path, "--store", store) as server:
        for rows, text in returned.items():
            assert server.http.get(f"/v1/plans/{json.loads(text)['id']}").text == text
            assert post(server, rows).text == text
        assert server.metric("shardplan_searches_total") == 0

        # Pages are newest first, and a plan that arrives between two of them shifts neither.
        everything = list(_listed(server, 500))
        assert {json.loads(text)["id"] for text in returned.values()} <= {
            p["id"] for p in everything
        }
        pages = _listed(server, 5)
        first, newest = next(pages), server.client.plan(request(10**6))
        assert [first, *pages] == everything
        summary = next(_listed(server, 1))
        assert (summary["id"], summary["tables"], summary["ranks"]) == (newest.id, 2, 1)


def test_replicas_share_plans_and_searches(store, tmp_path, threads):
    starting = [Server(tmp_path, "--store", store, "--workers", 1) for _ in range(2)]
    with starting[0] as one, starting[1] as other:
        searcher = suspend_searcher(one)
        first = threads.submit(post, one)
        wait_for_searches(one, running=1)
        second = threads.submit(post, other)
        own = other.client.plan(request(7))
        searcher.resume()
        assert first.result().raise_for_status().text == second.result().text
        assert one.client.get(own.id) == own
        assert [replica.metric("shardplan_searches_total") for replica in (one, other)] == [1, 1]


@pytest.mark.parametrize("is_empty", [True, False])
def test_replicas_may_start_together_on_a_store_that_lacks_tables(store, threads, is_empty):
    stored = 0 if is_empty else len(_fill_as_the_release(store))
    replicas, together = [Store(store) for _ in range(6)], threading.Barrier(6)

    def start(replica):
        with contextlib.closing(replica):
            together.wait()
            return replica.listing("", 0, 1).found

    assert list(threads.map(start, replicas)) == [stored] * 6


def test_the_claim_of_a_dead_replica_lapses(store):
    with contextlib.closing(Store(store)) as shared:
        assert shared.claim("key", "dead", seconds=3600)
        assert not shared.claim("key", "living", seconds=3600)
        assert shared.claim("key", "dead", seconds=-1)
        assert shared.claim("key", "living", seconds=3600)
        shared.release("key", "dead")
        assert not shared.claim("key", "third", seconds=3600)


def test_a_store_of_a_newer_version_is_refused(store):
    with contextlib.closing(Store(store)) as made:
        made.check()
    _execute(store, "UPDATE shardplan_schema SET version = 99")
    with contextlib.closing(Store(store)) as newer, pytest.raises(ServiceError) as caught:
        newer.check()
    assert "schema version 99, from a newer shardplan" in str(caught.value)


def _fill_as_the_release(store, release="88369fe"):
    """Give a store the release's tables and rows, and return its plans' ids."""
    file = RELEASES / release / "store.sqlite"
    released = sql.create_engine(f"sqlite:///file:{file}?immutable=1&uri=true")
    (old := sql.MetaData()).reflect(released)
    url = store.replace("postgresql://", "postgresql+psycopg://")
    with released.connect() as source, sql.create_engine(url, poolclass=sql.NullPool).begin() as to:
        for table in old.sorted_tables:
            rows = [dict(row) for row in source.execute(table.select()).mappings()]
            same = tables.metadata.tables[table.name]
            assert same.c.keys() == table.c.keys()
            same.create(to)
            for row in rows:
                to.execute(same.insert().values({k: v for k, v in row.items() if k != "serial"}))
        return source.exec_driver_sql("SELECT id FROM shardplan_plans").scalars().all()


def test_a_store_of_the_release_is_listed_and_searched(store, tmp_path):
    ids = _fill_as_the_release(store)
    damaged = ids[0][:12] + "0" * 52
    _execute(
        store,
        "INSERT INTO shardplan_plans (id, created_at, tables, ranks, latency_us, json_gzip) "
        f"SELECT '{damaged}', 0, 1, 1, 1, substr(json_gzip, 1, 9) FROM shardplan_plans LIMIT 1",
    )
    with Server(tmp_path, "--store", store) as server:

        def found(search):
            listing = server.http.get("/web/plans", params={"search": search}).json()
            return [plan["id"] for plan in listing["plans"]]

        wait_for(lambda: server.http.get("/web/plans").json()["undescribed"] == 0)
        new = server.client.plan(request()).id
        assert sorted(found("")) == sorted([new, damaged, *ids])
        assert [plan[:12] for plan in found("CLICKED_items l4")] == ["32a8a47c418a"]
        assert found(new[:12]) == [new]
        assert found("%") == found("i_ems") == found("\0") == []
        assert [server.client.get(plan).id for plan in ids] == ids
        assert "several plans" in server.http.get(f"/plans/{damaged[:12]}").json()["detail"]
        assert server.http.get(f"/plans/{ids[0][:20]}").status_code == 200
        assert "is damaged" in server.http.get(f"/plans/{damaged}").json()["detail"]

        _execute(store, f"DELETE FROM shardplan_plans WHERE id = '{new}'")
        assert found(new[:12]) == []


@pytest.fixture(scope="module")
def sized():
    """A fleet, its plan and that plan's description, as a search gives them to the store."""
    return jobs.search(jobs.read(StoredFleet, json.dumps(fleet_request()).encode(), {}), {})


@pytest.mark.parametrize("release", ["88369fe", "45a5042"])
def test_a_store_of_a_release_takes_a_fleet_beside_its_plans(store, sized, release):
    ids = _fill_as_the_release(store, release)
    fleet, plan, _ = sized
    with contextlib.closing(Store(store)) as opened:
        opened.put("key", *sized)
    with contextlib.closing(Store(store)) as again:
        assert again.answer(StoredFleet, "key") == fleet
        assert {summary.id for summary in again.recent(9).plans} == {plan.id, *ids}


@pytest.mark.parametrize(("table", "plans_left"), [("plans", 0), ("fleets", 1)])
def test_a_fleet_is_forgotten_with_its_row_or_its_plans(store, sized, table, plans_left):
    fleet, plan, _ = sized
    with contextlib.closing(Store(store)) as opened:
        opened.put("key", *sized)
        _execute(store, f"DELETE FROM shardplan_{table}")
        assert opened.answer(StoredFleet, "key") is None
        assert opened.starting_with(StoredFleet, fleet.id) == []
        assert len(opened.starting_with(StoredPlan, plan.id)) == plans_left


@pytest.fixture
def planner_copy(tmp_path):
    return shutil.copytree(Path(shardplan.__file__).parent, tmp_path / "other" / "shardplan")


def test_other_hardware_figures_do_not_get_the_stored_answer(server, tmp_path, planner_copy):
    stored = post(server).text
    # A line more, and so the very same request: only the planner's files tell the two apart.
    with (planner_copy / "hardware.json").open("a") as file:
        file.write("\n")
    store = server.log_path.with_name("shardplan.db")
    environment = {"PYTHONPATH": str(planner_copy.parent)}
    with Server(tmp_path, "--store", store, environment=environment, start=as_program) as other:
        assert post(other).text == stored
        assert other.metric("shardplan_searches_total") == 1


def test_the_key_follows_the_planners_code_and_not_its_place(planner_copy, monkeypatch):
    installed = planner_fingerprint()
    monkeypatch.setattr(shardplan, "__file__", str(planner_copy / "__init__.py"))
    assert planner_fingerprint() == installed
    with (planner_copy / "_sharding" / "row_wise.py").open("a") as file:
        file.write("\n")
    assert planner_fingerprint() != installed


def test_a_full_disk_gives_503_until_there_is_room(tmp_path):
    with Server(tmp_path) as server:
        stored = post(server).text
        process = psutil.Process(server.process.pid)
        unlimited = process.rlimit(psutil.RLIMIT_FSIZE)
        size = (tmp_path / "shardplan.db-wal").stat().st_size
        # Room for the claim, so that it is the plan that cannot be written.
        process.rlimit(psutil.RLIMIT_FSIZE, (size + 3 * 4096, unlimited[1]))
        for rows in (1, 2):
            refused = post(server, rows)
            assert code_of(refused) == (503, "store_unavailable")
            assert refused.headers["retry-after"] == "1"
        assert server.metric("shardplan_searches_total") == 2
        assert post(server).text == stored
        process.rlimit(psutil.RLIMIT_FSIZE, unlimited)
        assert server.client.get(post(server, 1).json()["id"]).groups


def test_a_database_that_is_down_or_full_gives_503_until_it_is_back(
    postgres, postgres_store, tmp_path
):
    url = sql.make_url(postgres_store)

    def allow_connections(allowed):
        postgres(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS {allowed}")
        postgres(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s",
            [url.database],
        )

    allow_connections(False)
    with Server(tmp_path, "--store", postgres_store) as server:
        for rows in (1, 2):
            for refused in (post(server, rows), server.http.get("/v1/plans")):
                assert code_of(refused) == (503, "store_unavailable")
            assert server.http.get("/healthz").status_code == 200
            allow_connections(True)
            assert post(server, rows).status_code == 200
            allow_connections(False)

        allow_connections(True)
        _execute(
            postgres_store,
            "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE disk_full; END $$; "
            "CREATE TRIGGER no_room BEFORE INSERT ON shardplan_plans EXECUTE FUNCTION no_room()",
        )
        assert code_of(post(server, 3)) == (503, "store_unavailable")
        _execute(postgres_store, "DROP FUNCTION no_room CASCADE")
        assert post(server, 3).status_code == 200
    assert not url.password or url.password not in server.log_path.read_text()


@pytest.mark.parametrize(
    "spelt", ["me:hunter%402@{}/plans", "{}/plans?user=me&password=hunter%402"]
)
def test_a_store_password_is_in_no_message(spelt):
    pytest.importorskip("psycopg")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(ServiceError, match=place) as caught:
            Store("postgresql://" + spelt.format(place)).check()
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@127.0.0.1/plans",
        "postgresql://me:hunter2/plans",
        "postgresql://me:a@hunter2@127.0.0.1/plans",
        "postgresql://me:a@hunter2?b@127.0.0.1/plans",
        "postgresql://127.0.0.1:5432/plans?password=a@hunter2",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_a_url_that_could_be_misread_is_refused_before_any_connection(url):
    with pytest.raises(InvalidRequestError, match="%40") as caught:
        Store(url)
    assert "hunter" not in str(caught.value)
