"""A runtime that is missing, mismatched or slow says so, with the cure."""

import re
import sys
import tomllib
from importlib.metadata import version

import pytest
import torch

from shardplan._installed import Installation
from shardplan_api._cli import main
from tests.support import ROOT
from tests.support.processes import new_python

IMPORT = """
import shardplan
try:
    import shardplan_torch
except shardplan.ShardplanError as error:
    assert isinstance(error, ImportError)
    print(error)
"""
DOCTOR = "from shardplan_api._cli import main; main(['doctor'])"
CUDA_BUILD_ON_AVX = torch.version.cuda and "AVX" in torch.backends.cpu.get_cpu_capability()


def pretend_installed(folder, name, number):
    metadata = folder / f"{name.replace('-', '_')}-{number}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {number}\n")


def stack(torch="2.13.0+cpu", torchrec="1.8.0", fbgemm=None, missing=(), has_driver=False):
    fbgemm = {"fbgemm-gpu-cpu": "1.8.0"} if fbgemm is None else fbgemm
    return Installation(
        numba="0.68.1",
        torch=torch,
        torchrec=torchrec,
        fbgemm=fbgemm,
        missing=missing,
        has_driver=has_driver,
    )


def test_a_missing_package_gives_the_command_and_doctor_still_runs():
    hide = "import sys; sys.modules['torchrec'] = None\n"
    result = new_python(hide + IMPORT + DOCTOR)
    for text in (result.stdout, result.stderr):
        assert "torchrec is not installed" in text
        assert f"{sys.executable} -m pip install --no-deps 'torchrec==" in text
    assert version("torch") in result.stdout
    assert result.returncode == 1
    assert "Traceback" not in result.stderr


def test_without_numba_the_import_gives_the_command():
    result = new_python("import sys; sys.modules['numba'] = None\n" + IMPORT)
    assert "numba is not installed" in result.stdout
    assert "'numba>=0.68'" in result.stdout


def test_without_a_temporary_folder_the_error_says_so_and_prescribes_no_install():
    read_only = "import tempfile; tempfile._candidate_tempdir_list = lambda: ['/proc']\n"
    # torch sets this in the tests' own process, and then needs no temporary folder.
    read_only += "import os; os.environ.pop('TORCHINDUCTOR_CACHE_DIR', None)\n"
    said = new_python(read_only + IMPORT).stdout
    assert "needs a temporary folder" in said
    assert "pip" not in said


def test_versions_that_do_not_go_together_are_named(tmp_path):
    pretend_installed(tmp_path, "torchrec", "1.2.0")
    result = new_python(IMPORT, PYTHONPATH=str(tmp_path))
    assert f"torchrec 1.2.0 goes with torch 2.7, but torch is {version('torch')}" in result.stdout


def test_clashing_builds_that_fail_to_load_are_both_removed(tmp_path):
    for build in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        pretend_installed(tmp_path, build, version("torchrec"))
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('libnvidia-ml.so.1: cannot open')")
    result = new_python(IMPORT, PYTHONPATH=str(tmp_path))
    assert "are installed together" in result.stdout
    assert "libnvidia-ml.so.1" in result.stdout
    assert "pip uninstall -y fbgemm-gpu-cpu fbgemm-gpu && " in result.stdout


def test_doctor_reports_a_clash_that_happens_to_load(tmp_path, monkeypatch, capsys):
    import shardplan_torch  # noqa: F401

    for build in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        pretend_installed(tmp_path, build, version("torchrec"))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    assert "are installed together" in capsys.readouterr().err


def test_doctor_reports_versions_and_kernel_speed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["doctor"])
    text = capsys.readouterr().out
    assert re.search(rf"TorchRec +{re.escape(version('torchrec'))}", text)
    assert re.search(r"CPU lookups +\d+ ns .* on one core", text)


def test_the_cure_installs_what_the_extras_do():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    nothing = {"torch": None, "torchrec": None, "fbgemm": {}, "missing": ("torch",)}
    for extra, has_driver in (("cpu", False), ("cuda", True)):
        cure = stack(**nothing, has_driver=has_driver).cure()
        for requirement in project["optional-dependencies"][extra]:
            assert requirement in cure or requirement.startswith("safetensors")
        assert "shardplan" not in cure.replace(sys.executable, "")


def test_the_cure_keeps_a_torch_that_has_an_fbgemm():
    broken = stack(torch="2.14.1", fbgemm={"fbgemm-gpu": "1.9.0"}, torchrec="1.9.0")
    assert "no NVIDIA driver" in broken.fault()
    assert "'fbgemm-gpu-cpu==1.9.*'" in broken.cure()
    assert "torch==" not in broken.cure()
    assert "torch==2.13.0" in stack(torch="2.5.1").cure()


@pytest.mark.parametrize(
    "fine",
    [
        stack(),
        stack("2.14.1", "1.9.0", {"fbgemm-gpu": "1.9.0+cu130"}, has_driver=True),
        stack("2.15.0", "1.10.0", {"fbgemm-gpu-cpu": "1.10.0"}),
        stack("2.16.0.dev20270101", "2027.1.1", {"fbgemm-gpu-nightly-cpu": "2027.1.1"}),
    ],
)
def test_matching_later_and_nightly_stacks_are_let_through(fine):
    assert fine.fault() is None


@pytest.mark.skipif(not CUDA_BUILD_ON_AVX, reason="only torch's CUDA build has the slow kernels")
def test_slow_kernels_are_prevented_or_warned_about_and_the_cure_works():
    assert "slower" not in new_python("import shardplan_torch, torchrec").stderr
    late = "import torchrec, shardplan_torch"
    warning = new_python(late, LD_PRELOAD="").stderr
    assert "30 times slower" in warning
    cured = new_python(late, LD_PRELOAD=re.search(r"LD_PRELOAD=(\S+)", warning)[1])
    assert (cured.returncode, "slower" in cured.stderr) == (0, False)
