"""What makes a folder's credentials, and what leaves them alone."""

import os

import pytest
from cryptography import x509

from shardplan_torch import save_weights
from tests.support.builders import collection
from tests.support.publishing import fill, weights_files
from tests.support.remote_models import TABLES, load


@pytest.fixture
def folder(tmp_path):
    save_weights(collection(TABLES), tmp_path / "weights")
    return tmp_path / "weights"


def access(path):
    status = path.stat()
    return status.st_mode, status.st_gid, status.st_uid


def use(folder, run):
    fill(folder, 1)
    save_weights(collection(TABLES, seed=1), folder, published="drop")
    save_weights(collection(TABLES, seed=2), folder, stage=True)
    for command in ("promote", "rollback", "compact"):
        assert run(command, folder)[0] == 0


@pytest.mark.parametrize("mask", [0o022, 0o027, 0o077])
def test_the_first_save_makes_them_as_readable_as_its_weights(tmp_path, mask):
    before = os.umask(mask)
    try:
        save_weights(collection(TABLES), tmp_path)
    finally:
        os.umask(before)
    assert {access(x) for x in weights_files(tmp_path)} == {access(tmp_path / "credentials.pem")}


@pytest.mark.parametrize("flags", [[], ["--rotate"]])
def test_the_command_makes_them_as_readable_as_the_weights(folder, run, flags):
    for path in filter(os.path.isfile, folder.rglob("*")):
        path.chmod(0o640)
        os.chown(path, *[4321 if os.geteuid() == 0 else -1] * 2)
    if not flags:
        (folder / "credentials.pem").unlink()
    assert run("credentials", folder, *flags)[0] == 0
    assert {access(x) for x in weights_files(folder)} == {access(folder / "credentials.pem")}


def test_they_do_not_expire(folder):
    certificate = x509.load_pem_x509_certificate((folder / "credentials.pem").read_bytes())
    assert certificate.not_valid_after_utc.year == 9999


def test_nothing_but_a_rotation_changes_them(folder, run):
    made = (folder / "credentials.pem").read_bytes()
    use(folder, run)
    assert "is there already" in run("credentials", folder)[1]
    assert (folder / "credentials.pem").read_bytes() == made
    assert "work for 600 s more" in run("credentials", folder, "--rotate")[1]
    assert (folder / "credentials.pem").read_bytes() != made


def test_no_later_write_makes_them_again(folder, run):
    (folder / "credentials.pem").unlink()
    use(folder, run)
    assert not (folder / "credentials.pem").exists()


def test_no_save_copies_them(folder, run, tmp_path):
    save_weights(load(folder), tmp_path / "saved")
    assert run("convert", folder, tmp_path / "converted")[0] == 0
    key = (folder / "credentials.pem").read_bytes().splitlines()[3]
    holders = [x for x in tmp_path.rglob("*") if x.is_file() and key in x.read_bytes()]
    assert holders == [folder / "credentials.pem"]


def test_damaged_ones_are_named_and_a_rotation_replaces_them(folder, run):
    (folder / "credentials.pem").write_bytes((folder / "credentials.pem").read_bytes()[:400])
    status, _, said = run("credentials", folder)
    assert (status, "credentials.pem is damaged" in said) == (1, True)
    assert [run("credentials", folder, *flags)[0] for flags in (["--rotate"], [])] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nowhere"], "does not exist"), (["weights", "--grace", 5], "goes with --rotate")],
)
def test_bad_arguments(folder, run, arguments, message):
    status, _, said = run("credentials", *arguments)
    assert status
    assert message in said
