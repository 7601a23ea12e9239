"""Our folder in a bucket."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from shardplan import SetupError, WeightsError
from shardplan_torch import Publisher, counters, publish_rows, reload, save_weights, shard
from shardplan_torch._store import row_files
from tests.support import ROOT, bucket
from tests.support.builders import digest_of
from tests.support.cluster import in_processes
from tests.support.publishing import reaches
from tests.support.whole_models import Towers, publish_all, save, serve, shown, towers_plan


@pytest.fixture
def command(run):
    def succeed(*arguments):
        status, output, errors = run(*arguments)
        assert status == 0, errors
        return output

    return succeed


@pytest.mark.parametrize("name", ["ranker", "a b/é#%41?[x]*/", "weights"])
def test_a_follower_takes_changes_checkpoints_and_rollbacks(proxy, command, name):
    save(url := bucket.new_url(name), 0)
    model = serve(url, follow="checkpoints")
    for act, expected in [
        (lambda: publish_all(url, 1, step=1), 1),
        (lambda: save(url, 2, step=1), 2),
        (lambda: command("rollback", url), 1),
    ]:
        act()
        reaches(model, json.loads(command("versions", url, "--json"))["current"])
        assert shown(model) == [expected] * 4


def test_a_staged_checkpoint_is_promoted_and_old_files_go(url, command, monkeypatch):
    monkeypatch.setattr(row_files, "INLINE_BYTES", 100)
    save(url, 0)
    publish_all(url, 1)
    assert shown(serve(url, version=save(url, 2, stage=True, published="drop"))) == [2] * 4
    assert [key for key in bucket.keys_in(url) if key.startswith("rows/")]
    command("promote", url)
    save(url, 3)
    publish_all(url, 4)
    command("compact", url)
    assert shown(serve(url)) == [4] * 4
    kinds = [key.partition("/")[0] for key in bucket.keys_in(url)]
    assert (kinds.count("weights"), kinds.count("rows")) == (3, 1)  # of the last change


def test_a_trainer_publishes_through_a_bucket(url):
    save_weights(model := Towers(0), url)
    publisher, follower = Publisher(url, model), serve(url, follow=True)
    model.load_state_dict(Towers(1).state_dict())
    reaches(follower, publisher.publish(step=1))
    assert shown(follower) == [1] * 4


def test_a_folder_is_copied_between_a_disk_and_buckets(url, tmp_path, command):
    model = nn.ModuleDict({"a": nn.Embedding(200_000, 16), "b": nn.Linear(2, 2)})
    save_weights(model, tmp_path / "first")
    for source, folder in [
        (tmp_path / "first", url),
        (url, url + "2"),
        (url + "2", tmp_path / "last"),
    ]:
        command("convert", source, folder)
    assert digest_of(tmp_path / "last") == digest_of(tmp_path / "first")


def test_a_model_moves_from_a_disk_to_a_bucket(url, tmp_path):
    save(tmp_path / "local", 0)
    model = serve(tmp_path / "local", follow=True)
    save(url, 1)
    reload(model, weights=url)
    reaches(model, publish_all(url, 2))
    assert shown(model) == [2] * 4


def test_a_folder_that_was_uploaded_file_by_file_goes_on(url, tmp_path):
    save(tmp_path / "local", 0)
    publish_all(tmp_path / "local", 1)
    assert shown(serve(bucket.upload(tmp_path / "local", url))) == [1] * 4
    assert publish_all(url, 2) == 2


def test_a_folder_of_an_older_release_is_read_and_left_as_it_is(url, tmp_path, command):
    old = next(path for path in (ROOT / "tests" / "release").rglob("changes-*")).parent
    before = bucket.keys_in(bucket.upload(old, url))
    for source, copy in [(url, "a"), (old, "b")]:
        command("convert", source, tmp_path / copy)
    assert digest_of(tmp_path / "a") == digest_of(tmp_path / "b")
    with pytest.raises(WeightsError, match="Choose another folder"):
        save(url, 0, published="drop")
    assert bucket.keys_in(url) == before


def publish_ten_rows(writer, url):
    publisher = Publisher(url)
    for n in range(10):
        publisher.publish({"user": ([10 * writer + n], torch.ones(1, 16))})


def test_writers_at_once_all_get_a_version_of_their_own(url):
    save(url, 0)
    in_processes(2, publish_ten_rows, url)
    model = serve(url)
    assert counters(model)["version"] == 20
    assert [shown(model, id_)[0] for id_ in range(20)] == [1] * 20


def test_a_url_that_passed_through_pathlib_is_still_a_url(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path(url), 1)
    assert shown(serve(url.replace("s3", "S3"))) == [1] * 4
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("hdfs://models/a", "hdfs:// is no storage that shardplan knows"),
        ("https://models/a", "AWS_ENDPOINT_URL"),
        ("file:///models/a", "Give a path"),
        (Path("s3a://models/a"), "s3a:// is no storage"),
        ("simplecache::s3://models/a", "is no storage"),
        ("s3:models/a", "s3://BUCKET/FOLDER"),
        ("s3://", "s3://BUCKET/FOLDER"),
        ("s3://key:secret@models/a", r"^a URL is s3://BUCKET/FOLDER(?!.*secret)"),
        ("s3://models/../a", "is no key"),
    ],
)
def test_any_other_url_is_refused_and_is_never_a_folder(tmp_path, monkeypatch, named, message):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: save(named, 0),
        lambda: shard(Towers(), towers_plan(), weights=named),
        lambda: publish_rows(named, "user", [], []),
    ):
        with pytest.raises(WeightsError, match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_the_extra_the_error_says_how_to_install_it(tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(SetupError, match=r"`bucket` extra.*pip install"):
        save(f"{scheme}://never-opened/a", 0)
    assert not list(tmp_path.iterdir())


def test_a_local_folder_that_is_named_like_a_url_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "s3:" / "models", 1)
    assert shown(serve("./s3:/models")) == [1] * 4


def test_what_is_missing_is_named(url):
    with pytest.raises(WeightsError, match=f"{url}: it does not exist"):
        serve(url)
    with pytest.raises(WeightsError, match=r"s3://absent.*bucket does not exist"):
        save("s3://absent/a", 0)


def test_wrong_credentials_are_named(url, monkeypatch):
    save(url, 0)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-password")
    with pytest.raises(WeightsError, match=r"s3://models.*AWS_\* variables") as caught:
        serve(url)
    assert "another-password" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000", "AWS_ENDPOINT_URL must start with https://"),
        ("AWS_ACCESS_KEY_ID", "key\n", "AWS_ACCESS_KEY_ID starts or ends with white space"),
    ],
)
def test_a_slip_in_a_variable_is_named(url, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(WeightsError, match=message):
        serve(url)
