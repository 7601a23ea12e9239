"""A bucket that loses requests and replies, goes away, or breaks its promise. And forks."""

import gc
import os
import signal
import threading
from datetime import timedelta

import pytest

from shardplan import WeightsError
from shardplan_torch import Publisher, counters, save_weights
from shardplan_torch._bucket import client
from shardplan_torch._store import bucket_storage
from shardplan_torch._store.upkeep import versions
from tests.support import bucket
from tests.support.processes import new_python, wait_for
from tests.support.publishing import reaches
from tests.support.whole_models import Towers, publish_all, save, serve, shown


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(
        client, "_RETRIES", {"max_retries": 1, "retry_timeout": timedelta(seconds=1)}
    )
    monkeypatch.setattr(bucket_storage, "_PATIENCE_S", 2.0)


def is_commit(request):
    return request.command == "PUT" and request.path[-12:].isdecimal()


def at_commits(count, act):
    """A fault that strikes so many commits. `act(send)` is the answer."""
    left = list(range(count))
    return lambda request, send: (
        act(send) if is_commit(request) and left and [left.pop()] else send()
    )


ERROR, CONFLICT = (500, [], b""), (409, [], b"")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "act",
    [
        lambda send: send() and None,
        lambda send: send() and ERROR,
        lambda _: None,
        lambda _: CONFLICT,
    ],
    ids=["reply lost", "reply is an error", "request lost", "conflict with nobody"],
)
def test_a_commit_with_no_true_answer_is_made_exactly_once(url, proxy, act, count):
    for version, commit in enumerate([lambda: save(url, 0), lambda: publish_all(url, 1)]):
        proxy.fault = at_commits(count, act)
        assert commit() == versions(url)["current"] == version
    assert shown(serve(url)) == [1] * 4


def test_a_request_that_arrives_after_its_writer_gave_up_on_it_is_not_doubled(url, proxy):
    save(url, 0)
    delayed = []

    def fault(request, send):
        if is_commit(request) and len(delayed) < 2:
            delayed.append(send)
            return None
        if is_commit(request):
            delayed[0]()
        return send()

    proxy.fault = fault
    assert publish_all(url, 1) == versions(url)["current"] == 1


@pytest.mark.parametrize("arrives", [False, True])
def test_a_trainer_goes_on_after_a_commit_whose_fate_it_could_not_learn(url, proxy, arrives):
    save_weights(model := Towers(0), url)
    publisher = Publisher(url, model)

    def fault(request, send):
        if is_commit(request):
            proxy.fault = lambda *_: None
            return (arrives and send() and None) or None
        return send()

    proxy.fault = fault
    model.load_state_dict(Towers(1).state_dict())
    with pytest.raises(WeightsError, match="cannot tell whether"):
        publisher.publish()
    proxy.fault = None
    assert publisher.publish() == 1
    assert shown(serve(url)) == [1] * 4


@pytest.mark.parametrize("hangs", [False, True])
def test_an_outage_leaves_a_server_serving(url, proxy, hangs):
    save(url, 0)
    models, is_over = [serve(url, follow=True), serve(url, mmap=True)], threading.Event()
    asked = []
    proxy.fault = lambda *_: asked.append(0) or (hangs and is_over.wait(60) and None) or None
    wait_for(lambda: asked)
    for model in models:
        assert shown(model) == [0] * 4
        assert counters(model)["version"] == 0
    proxy.fault = None
    is_over.set()
    reaches(models[0], publish_all(url, 1))
    assert shown(models[0]) == [1] * 4


def test_a_save_that_cannot_read_the_folders_types_does_not_change_them(url, proxy):
    save(url, 0, data_type="INT8")
    proxy.fault = lambda x, send: ERROR if x.command == "GET" and "/weights/" in x.path else send()
    with pytest.raises(WeightsError, match="cannot read"):
        save(url, 1, published="drop")
    proxy.fault = None
    assert versions(url)["current"] == 0


def test_an_upload_that_fails_leaves_the_folder_as_it_was(url, proxy):
    save(url, 0)
    proxy.fault = lambda request, send: ERROR if "partNumber" in request.path else send()
    with pytest.raises(WeightsError, match=r"cannot write s3://.*500"):
        save(url, 1)
    assert len(bucket.keys_in(f"{url}/weights")) == 1
    assert versions(url)["current"] == 0


@pytest.mark.parametrize("status", [200, 501])
def test_a_store_that_ignores_create_if_absent_is_refused(url, proxy, status):
    def fault(request, send):
        answer = send()
        return (status, [("ETag", '"0"')], b"") if answer[0] == 412 else answer

    proxy.fault = fault
    with pytest.raises(WeightsError, match="does not honour create-if-absent"):
        save(url, 0)
    # Its lease is deleted in the background.
    assert [key for key in bucket.keys_in(url) if not key.startswith("leases/")] == []


def in_a_fork(work):
    """What it gives or raises, as text. An alarm ends a child that hangs."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.write(writing, repr(work()).encode())
        except WeightsError as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as said:
        text = said.read()
    assert os.waitpid(pid, 0)[1] == 0
    return text


def test_a_fork_serves_what_was_loaded_and_refuses_the_bucket(url):
    save(url, 0)
    fixed, follower = serve(url, mmap=True), serve(url, follow=True)
    assert in_a_fork(lambda: shown(fixed)) == "[0.0, 0.0, 0.0, 0.0]"
    for work in (lambda: shown(follower), lambda: serve(url), lambda: publish_all(url, 1)):
        assert "does not survive a fork" in in_a_fork(work)
    reaches(follower, publish_all(url, 1))


def test_a_commit_that_may_have_landed_is_never_reported_as_a_plain_failure(url, proxy):
    save(url, 0)

    def fault(request, send):
        if is_commit(request):
            proxy.fault = lambda *_: (503, [], b"")
        return send()

    proxy.fault = fault
    with pytest.raises(WeightsError, match=r"cannot tell whether .* was committed"):
        publish_all(url, 1)


def test_new_clients_write_to_a_server_that_closes_their_connections(url, monkeypatch):
    """MinIO does that after it has refused a key that is taken, and the proxy does not."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.ENDPOINT)
    save(url, 0)
    for number in range(1, 30):
        monkeypatch.setenv("AWS_UNUSED", str(number))
        assert publish_all(url, number) == number
    assert not [key for key in bucket.keys_in(url) if key.endswith(".tmp")]


def test_dropping_a_model_does_not_wait_for_its_bucket(url, proxy):
    save(url, 0)
    model, is_over = serve(url), threading.Event()
    proxy.fault = lambda _, send: is_over.wait(60) and send()
    proxy.exchanges.clear()
    del model
    gc.collect()
    assert not proxy.exchanges
    is_over.set()
    wait_for(lambda: not bucket.keys_in(f"{url}/leases"))


def test_a_process_goes_on_after_its_main_thread_and_leaves_no_lease(url):
    code = (
        "import sys, threading; from tests.support.whole_models import *\n"
        "def work():\n"
        "    global model\n"
        "    threading.main_thread().join(); save(sys.argv[1], 0); publish_all(sys.argv[1], 1)\n"
        "    print(shown(model := serve(sys.argv[1], follow=True)))\n"
        "threading.Thread(target=work).start()"
    )
    done = new_python(code, url)
    assert done.stdout == "[1.0, 1.0, 1.0, 1.0]\n", done.stderr
    assert not bucket.keys_in(f"{url}/leases")
