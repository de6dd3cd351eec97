"""`make test-gpu` loads only this conftest, so these tests must need no fixture of the one above."""

import gc
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from rolltap.engines.embedded import models
from tests.gpu.shapes import ON_GPU, save_model


def pytest_report_header():
    return f"{torch.cuda.get_device_name()}: real shapes" if ON_GPU else "torch sees no GPU: tiny shapes"


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def saved():
    """Return a function from a shape's name to its model's folder."""
    # pytest would keep its own folders, and these take 30 GB.
    with TemporaryDirectory() as root:

        @cache
        def folder_of(name):
            save_model(name, Path(root, name))
            free_memory()
            return str(Path(root, name))

        yield folder_of


@pytest.fixture(autouse=True)
def _start_with_an_empty_gpu():
    free_memory()


@pytest.fixture
def bfloat16(monkeypatch):
    """Make the passes run in bfloat16, on a CPU too."""
    monkeypatch.setattr(models, "compute_dtype", lambda: torch.bfloat16)
