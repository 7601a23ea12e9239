"""Who gets in, who does not and what each side is told, and credentials that change."""

import os
import shutil
import signal
import socket
import time
from contextlib import ExitStack
from threading import Thread, Timer

import grpc
import psutil
import pytest
from cryptography.x509.oid import ExtendedKeyUsageOID

from shardplan import InvalidRequestError, RankDownError, WeightsError
from shardplan_api._cli import main
from shardplan_torch import counters, reload, save_weights, workers
from shardplan_torch._remote import stored_rows, tls
from tests.support.builders import make_batch
from tests.support.cluster import health, metric, states
from tests.support.network import Authority, channel_to, forwarder, host_and_port
from tests.support.processes import wait_for
from tests.support.remote_models import busy


def ready(worker):
    wait_for(lambda: health(worker)[0] == 200)
    return worker


def greets(channel):
    return (
        channel.unary_unary("/shardplan.Remote/Greet").future(b"{}", 90).code()
        is grpc.StatusCode.OK
    )


def gets_in(worker, folder, trusting=None):
    with channel_to(worker.address, folder, trusting) as channel:
        return greets(channel)


def saved_elsewhere(cluster):
    save_weights(cluster.build(), cluster.folder / "elsewhere", weights=cluster.weights)
    return cluster.folder / "elsewhere"


def test_a_copy_of_the_folder_is_a_member(one_rank):
    copy = shutil.copytree(one_rank.weights, one_rank.folder / "copy")
    one_rank.check(one_rank.connect([one_rank.listen(0, weights=copy)]))


def test_the_same_weights_saved_elsewhere_open_no_door(one_rank):
    worker, elsewhere = ready(one_rank.listen(0)), saved_elsewhere(one_rank)
    with pytest.raises(RankDownError, match=f"{worker.address}: .* those of another folder"):
        one_rank.connect([worker], weights=elsewhere)
    worker.says("refused a connection: it has the credentials of another folder")
    assert gets_in(worker, one_rank.weights)
    assert not gets_in(worker, elsewhere, trusting=one_rank.weights)


def test_a_client_that_shows_no_certificate_is_refused(one_rank):
    worker, pem = ready(one_rank.listen(0)), (one_rank.weights / "credentials.pem").read_bytes()
    name = tls.Credentials(None, one_rank.weights).current()[0].names[0]
    options = [("grpc.ssl_target_name_override", name)]
    with grpc.secure_channel(worker.address, grpc.ssl_channel_credentials(pem), options) as channel:
        assert not greets(channel)
    worker.says("it showed no certificate")


def test_a_stranger_at_a_rendezvous_is_told_why_and_never_dialled(one_rank):
    model = one_rank.start_all().shard()
    stranger = one_rank.start(0, weights=saved_elsewhere(one_rank))
    assert stranger.exit_status() == 1
    assert "those of another folder" in stranger.log()
    assert counters(model)["replicas_up"] == 1
    one_rank.check(model)


@pytest.mark.parametrize("is_plain", [False, True])
def test_rows_cross_the_network_readable_only_in_plain_text(one_rank, is_plain):
    worker = one_rank.listen(0, *["--insecure"] * is_plain)
    with forwarder(worker.address) as tap:
        model = one_rank.connect([tap], tls=False if is_plain else None)
        row = model(make_batch({"whole": [[3]]})).values().numpy().tobytes()
        assert (row in tap.answered) == is_plain


def test_a_launcher_in_plain_text_is_refused(one_rank):
    with pytest.raises(RankDownError, match="it speaks TLS, and this process plain text"):
        one_rank.connect([worker := one_rank.listen(0)], tls=False)
    worker.says("refused a connection: it speaks plain text")


def test_a_worker_in_plain_text_is_refused(one_rank):
    with pytest.raises(RankDownError, match=r"it speaks plain text\. Both sides must ask"):
        one_rank.connect([one_rank.listen(0, "--insecure")])


def test_a_rendezvous_in_plain_text_needs_no_credentials(one_rank):
    (one_rank.weights / "credentials.pem").unlink()
    one_rank.check(one_rank.start_all("--insecure").shard(tls=False))


def test_without_credentials_both_sides_give_the_command(one_rank, run):
    (one_rank.weights / "credentials.pem").unlink()
    command, worker = f"`shardplan credentials {one_rank.weights}`", one_rank.listen(0)
    with pytest.raises(WeightsError, match=command):
        one_rank.connect([worker])
    assert (worker.exit_status(), command in worker.log()) == (1, True)
    assert run("credentials", one_rank.weights)[0] == 0
    one_rank.check(one_rank.connect([one_rank.listen(0)]))


def test_a_flood_of_strangers_fails_no_call_and_leaves_a_short_log(one_rank):
    model = one_rank.connect([worker := one_rank.listen(0)])
    with busy(lambda: one_rank.check(model)), ExitStack() as held:
        for sent in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01" + bytes(99), b"x" * 9999] * 75:
            held.enter_context(socket.create_connection(host_and_port(worker.address))).send(sent)
        one_rank.check(one_rank.connect([worker]))
    worker.says("refused a connection")
    assert len(worker.log().splitlines()) < 10
    assert counters(model)["rank_errors"] == 0


@pytest.mark.parametrize(("way", "grace_s"), [("connect", 2), ("rendezvous", 2), ("connect", 0)])
def test_no_call_fails_in_a_rotation(one_rank, run, way, grace_s):
    worker = one_rank.listen(0) if way == "connect" else one_rank.start(0)
    model = one_rank.connect([worker]) if way == "connect" else one_rank.shard()
    with busy(lambda: one_rank.check(model), threads=2):
        assert run("credentials", one_rank.weights, "--rotate", "--grace", grace_s)[0] == 0
        time.sleep(grace_s + 2.5)
        worker.says("serving the launcher", 2)
    assert worker.log().count("loaded") == 1


def test_old_credentials_work_for_the_grace_period_and_then_their_connections_close(one_rank, run):
    old = shutil.copytree(one_rank.weights, one_rank.folder / "old")
    worker, lagging = ready(one_rank.listen(0)), one_rank.listen(0, weights=old)
    stale = one_rank.connect([worker], weights=old)
    with channel_to(worker.address, old) as opened:
        assert greets(opened)
        run("credentials", one_rank.weights, "--rotate", "--grace", 3600)
        wait_for(lambda: gets_in(worker, one_rank.weights))
        for model in (stale, one_rank.connect([worker], weights=old), one_rank.connect([lagging])):
            one_rank.check(model)
        run("credentials", one_rank.weights, "--rotate", "--grace", 0)
        wait_for(lambda: not greets(opened))
    wait_for(lambda: "before a rotation" in (workers(stale).status()[0].reason or ""))
    wait_for(lambda: states(model) == ["down"])
    with pytest.raises(RankDownError, match="before a rotation"):
        one_rank.check(stale)
    one_rank.check(one_rank.connect([worker]))


def test_a_client_that_hangs_with_an_answer_unread_does_not_prolong_a_grace_period(one_rank, run):
    old = shutil.copytree(one_rank.weights, one_rank.folder / "old")
    worker = ready(one_rank.listen(0))
    hung = one_rank.launcher(**one_rank.connecting([worker]))
    hung.call(stop_with_an_answer_unread, worker.pid)
    wait_for(lambda: psutil.Process(hung.pid).status() == psutil.STATUS_STOPPED)
    worker.resume()
    wait_for(lambda: metric(worker, "shardplan_lookups_total"))
    run("credentials", one_rank.weights, "--rotate", "--grace", 3600)
    wait_for(lambda: gets_in(worker, one_rank.weights))
    run("credentials", one_rank.weights, "--rotate", "--grace", 0)
    wait_for(lambda: not gets_in(worker, old), seconds=15)


def stop_with_an_answer_unread(model, worker):
    batch = make_batch({"whole": [[7]] + [[]] * 9999})
    stored_rows.LEAST_SAVED_BYTES = 1 << 60
    os.kill(worker, signal.SIGSTOP)
    for _ in range(40):
        Thread(target=model, args=[batch], daemon=True).start()
    Timer(1, os.kill, [os.getpid(), signal.SIGSTOP]).start()


def with_a_short_overlap(arguments):
    tls._OVERLAP_S = 2
    main(arguments)


@pytest.fixture
def short_overlap(monkeypatch):
    monkeypatch.setattr(tls, "_OVERLAP_S", 2)
    return {"command": with_a_short_overlap}


def test_a_link_that_is_switched_to_another_folder_goes_on_working(one_rank, short_overlap):
    (link := one_rank.folder / "live").symlink_to(one_rank.weights)
    worker, other = one_rank.listen(0, weights=link, **short_overlap), saved_elsewhere(one_rank)
    model = one_rank.connect([worker], weights=link)
    with busy(lambda: one_rank.check(model)):
        (one_rank.folder / "next").symlink_to(other)
        (one_rank.folder / "next").replace(link)
        wait_for(lambda: not gets_in(worker, one_rank.weights))
        reload(model, weights=link)
    one_rank.check(one_rank.connect([worker], weights=other))


def test_damaged_credentials_leave_running_processes_as_they_were(one_rank):
    model = one_rank.connect([worker := one_rank.listen(0)])
    (one_rank.weights / "credentials.pem").write_text("cut sh")
    worker.says("keeping the credentials as they were")
    one_rank.check(model)


@pytest.mark.parametrize("way", ["connect", "rendezvous"])
def test_a_teams_authority_takes_the_place_of_the_folders_credentials(one_rank, way):
    own = Authority().issue(one_rank.folder / "tls", with_rsa=True)
    (one_rank.weights / "credentials.pem").unlink()
    if way == "connect":
        one_rank.check(one_rank.connect([one_rank.listen(0, tls=own)], tls=own))
    else:
        one_rank.start(0, tls=own)
        one_rank.check(one_rank.shard(tls=str(own)))


def test_a_workers_certificate_may_have_the_name_in_connect(one_rank):
    team = Authority()
    worker = one_rank.listen(0, tls=team.issue(one_rank.folder / "theirs", "localhost"))
    own = team.issue(one_rank.folder / "ours", "launchers.ranker.svc")
    named = worker.address.replace("127.0.0.1", "localhost")
    one_rank.check(one_rank.shard(rendezvous=None, connect=[named], tls=own))
    with pytest.raises(RankDownError, match=r"none of the names 127\.0\.0\.1, launchers\.ranker"):
        one_rank.connect([worker], tls=own)


def test_another_authority_and_an_expired_certificate_are_named_on_both_sides(one_rank):
    team, folder = Authority(), one_rank.folder
    worker = one_rank.listen(0, tls=team.issue(folder / "good"))
    with pytest.raises(RankDownError, match="from CN=team, is of another authority"):
        one_rank.connect([worker], tls=Authority("other").issue(folder / "other"))
    worker.says("another authority")
    with pytest.raises(RankDownError, match="this process's certificate expired at 20"):
        one_rank.connect([worker], tls=team.issue(folder / "old", days=-1))
    worker.says("its certificate has expired")
    with pytest.raises(RankDownError, match="its certificate expired at 20"):
        one_rank.connect([expired := one_rank.listen(0, tls=folder / "old")], tls=folder / "good")
    assert f"the certificate in {folder / 'old'} expired at" in expired.log()


def test_a_certificate_that_is_only_for_servers_is_named_on_both_sides(one_rank):
    own = Authority().issue(one_rank.folder / "tls", uses=[ExtendedKeyUsageOID.SERVER_AUTH])
    with pytest.raises(RankDownError, match="lacks the usage `client auth`"):
        one_rank.connect([worker := one_rank.listen(0, tls=own)], tls=own)
    worker.says("does not allow `client auth`")


def test_a_worker_that_does_not_trust_the_launchers_authority_is_named(one_rank):
    team, other = Authority(), Authority("other")
    own = other.issue(one_rank.folder / "ours")
    (own / "ca.crt").write_bytes(team.pem + other.pem)
    with pytest.raises(RankDownError, match="does not trust this process's authority, CN=other"):
        one_rank.connect([one_rank.listen(0, tls=team.issue(one_rank.folder / "theirs"))], tls=own)


@pytest.mark.parametrize("is_new_authority", [False, True])
def test_no_call_fails_when_certificates_are_renewed(one_rank, short_overlap, is_new_authority):
    team, own = Authority(), one_rank.folder / "tls"
    worker = one_rank.listen(0, tls=team.issue(own), **short_overlap)
    model = one_rank.connect([worker], tls=own)
    with busy(lambda: one_rank.check(model), threads=2):
        (Authority("next") if is_new_authority else team).issue(own)
        time.sleep(5)
    fresh = shutil.copytree(own, one_rank.folder / "fresh")
    one_rank.check(one_rank.connect([worker], tls=fresh))
    assert worker.log().count("serving the launcher") > 2


@pytest.mark.parametrize(
    ("file", "source", "message"),
    [
        ("tls.key", "tls.key", "the key does not go with the certificate"),
        ("tls.key", "tls.crt", "the key is no PEM private key"),
        ("tls.crt", "tls.key", "the certificate is no PEM certificate"),
        ("ca.crt", "tls.key", "the authority is no PEM certificate"),
    ],
)
def test_a_wrong_file_is_named(idle, tmp_path, file, source, message):
    own, other = (Authority().issue(tmp_path / name) for name in ("own", "other"))
    shutil.copy(other / source, own / file)
    with pytest.raises(InvalidRequestError, match=f"tls: in {own}, {message}"):
        idle.shard(tls=own)
