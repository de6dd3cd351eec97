"""`pip install '.[sglang]'` resolves, and training works with the releases that it may bring."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rolltap_trainers.local import sglang_process, train
from rolltap_trainers.local.plan import make_plan
from tests.real.test_training import check_steps
from tests.support import sglang, trainees
from tests.support.commands import invoke
from tests.support.processes import CACHE, ROOT

SCRIPT = ROOT / "tests/real/sglang-cpu.sh"
# These cover LoRA and full weights, shared prefixes against plain rows, experts, windows, caps and sinks.
CORE_CHECKS = [
    "tests/gpu/test_gap.py",
    "tests/gpu/test_prefixes.py",
    "tests/trainers/test_families.py::test_one_list_is_trained_saved_and_served",
    *(
        f"tests/trainers/test_prefixes.py::test_gradients_equal_those_of_plain_rows[{case}]"
        for case in ("qwen3_moe-full", "qwen3_vl-lora", "gemma2-lora", "gemma3-full", "gpt_oss-lora")
    ),
]


@pytest.fixture(scope="module")
def installed():
    """Return the folder of SGLang's CPU build."""
    subprocess.run(["bash", SCRIPT, "install", CACHE / "sglang"], check=True)
    return CACHE / "sglang"


@pytest.fixture(scope="module")
def its_transformers(installed):
    [packages] = installed.glob("venv/lib/*/site-packages")
    [found] = distributions(name="transformers", path=[str(packages)])
    return found


@pytest.mark.real
@pytest.mark.xdist_group("sglang")
def test_the_learner_works_on_sglangs_transformers(its_transformers, tmp_path):
    packages = tmp_path / "packages"
    packages.mkdir()
    for name in ("transformers", f"transformers-{its_transformers.version}.dist-info"):
        (packages / name).symlink_to(its_transformers.locate_file(name))
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    program = "import pytest, transformers; print(transformers.__version__); exit(pytest.main())"
    checks = subprocess.run(
        [sys.executable, "-c", program, "-q", "-m", "real", "--basetemp", tmp_path / "tests", *CORE_CHECKS],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert checks.returncode == 0, checks.stdout[-8000:] + checks.stderr[-2000:]
    assert checks.stdout.splitlines()[0] == its_transformers.version


@pytest.mark.slow
def test_the_extra_resolves_to_the_transformers_that_is_tested(its_transformers, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip = [tmp_path / "venv/bin/pip", "install", "--quiet"]
    # With these, a dry run reads each wheel's metadata and leaves its gigabytes. They change no choice.
    subprocess.run([*pip, "pip>=25.3"], check=True)
    dry_run = ["--dry-run", "--use-feature", "fast-deps", "--report", tmp_path / "report.json"]
    subprocess.run([*pip, *dry_run, ".[sglang]"], cwd=ROOT, check=True)
    chosen = [item["metadata"] for item in json.loads((tmp_path / "report.json").read_text())["install"]]
    versions = {canonicalize_name(package["name"]): package["version"] for package in chosen}
    # The plan's --enable-memory-saver imports the last of these.
    assert {"sglang", "peft", "torch-memory-saver"} <= versions.keys()
    assert versions["transformers"] == its_transformers.version


@pytest.fixture(scope="module")
def lowest_release(installed, tmp_path_factory):
    """Return a folder with an `sglang` command of the lowest release that the extra allows."""
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["sglang"]
    [[floor]] = [each.specifier for each in map(Requirement, extra) if each.name == "sglang"]
    folder = tmp_path_factory.mktemp("lowest")
    (folder / "venv").symlink_to(installed / "venv")
    shutil.copy(installed / "installed", folder)
    # The script puts `shim` ahead of the environment's own packages.
    pip = [installed / "venv/bin/python", "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder / "shim", f"sglang=={floor.version}"], check=True)
    words = ["bash", str(SCRIPT), "command", str(folder)]
    (folder / "sglang").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (folder / "sglang").chmod(0o755)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [16, 0])
def test_the_lowest_release_trains(lowest_release, tiny_model, tmp_path, monkeypatch, lora_rank):
    monkeypatch.setattr(sglang_process, "program", lambda: str(lowest_release / "sglang"))
    # A CPU has no memory to give back, but the server must take the requests and then sample as before.
    monkeypatch.setattr(train, "make_plan", lambda *given: replace(make_plan(*given), releases_cache=True))
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text('{"prompt": "Say something."}\n{"prompt": "Say more."}')
    flags = f"--agent {trainees.TWO_TURNS} --group-size 3 --max-tokens 4 --keep-uniform --max-context 512"
    flags += f" --lora-rank {lora_rank} --learning-rate 3e-3 --steps 3"
    invoke(
        "train", tasks, "--model", tiny_model, "--store", tmp_path, "--engine", sglang.ON_CPU, *flags.split()
    )
    assert check_steps(tmp_path, tiny_model) == 3
    [log] = tmp_path.glob("runs/*/sglang-0.log")
    assert log.read_text().count('/resume_memory_occupation HTTP/1.1" 200') == 3
