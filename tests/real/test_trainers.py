"""The shims in their trainers' own environments, cut off from the network. The checks are in trainers/."""

import os
import subprocess
import tempfile

import pytest

from tests.support.processes import CACHE, ROOT, clean_environment, isolated, running

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("trainers")]


def scripts_of(kind):
    subprocess.run(["bash", ROOT / "tests/real/environments.sh", kind, CACHE / kind], check=True)
    return CACHE / kind / "venv/bin"


@pytest.fixture
def ray_folder():
    """A killed cluster leaves a note that others would try to join. Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield folder


@pytest.fixture
def check(tiny_model, tiny_qwen, tmp_path, ray_folder):
    def run(name, kind, *paths, **variables):
        scripts = scripts_of(kind)
        variables |= {
            "RAY_TMPDIR": ray_folder,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PATH": f"{scripts}:{os.environ['PATH']}",
        }
        command = [
            scripts / "pytest",
            "--noconftest",
            "-p",
            "no:cacheprovider",
            f"--basetemp={tmp_path / 'inner'}",
        ]
        environment = clean_environment(tmp_path, TINY_MODEL=tiny_model, TINY_QWEN=tiny_qwen, **variables)
        with running(
            isolated(*command, f"tests/real/trainers/{name}.py"), cwd=ROOT, env=environment
        ) as process:
            return process.wait(1500)

    return run


def test_rolltap_installs_beside_verl():
    assert subprocess.run([scripts_of("verl") / "pip", "check"]).returncode == 0


def test_verl(check):
    assert check("on_verl", "verl") == 0


def test_verl_trains(check):
    assert check("on_verl_training", "verl", VERL_LOSS=os.environ.get("VERL_LOSS", "ppo")) == 0


def test_skyrl(check):
    assert check("on_skyrl", "skyrl") == 0


def test_replicas_on_ray(check):
    assert check("on_ray", "ray") == 0


def test_tinker_on_skyrls_server(check):
    assert check("on_tinker", "skyrl") == 0


@pytest.mark.skipif(
    not {"SLIME_DIR", "MEGATRON_DIR"} <= os.environ.keys(),
    reason="set SLIME_DIR and MEGATRON_DIR to checkouts of slime and Megatron-LM",
)
def test_slime(check):
    checkouts = {name: os.environ[name] for name in ("SLIME_DIR", "MEGATRON_DIR")}
    # For its stubs of SGLang's kernels.
    subprocess.run(["bash", ROOT / "tests/real/sglang-cpu.sh", "install", CACHE / "sglang"], check=True)
    paths = (*checkouts.values(), CACHE / "sglang/shim")
    assert check("on_slime", "slime", *paths, TORCHDYNAMO_DISABLE=1, **checkouts) == 0
