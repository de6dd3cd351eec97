"""Adds versions to a store's log of releases, as a follower would."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from rolltap.store.catalog import Catalog
from rolltap.store.releases import Judged, Proposed, ReleaseLog


def write_adapter(folder, base, weights=()):
    """An adapter's files, and beside them the `weights` of a fake learner."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"base_model_name_or_path": str(base), "r": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {"base_model.model.q_proj.lora_A.weight": np.zeros(4, np.float32)}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "weights.json").write_text(json.dumps(list(weights)))


def log_of(store):
    return ReleaseLog(Catalog(store).objects)


def propose(store, model, share=0.5, lessons=(), parent=None):
    log = log_of(store)
    history = log.read()
    number = max(history.versions) + 1
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), model)
        adapter = log.upload(number, Path(folder), list(lessons))
    parent = history.live.number if parent is None else parent
    event = Proposed(
        version=number, adapter=adapter, model=str(model), parent=parent, run_id="r", step=1, share=share
    )
    log.add(lambda _: [event])
    return number


def judge(store, number, state="released"):
    log = log_of(store)
    log.delete_unreleased(
        log.add(lambda _: [Judged(version=number, state=state, reason="As the test says.")])
    )


def release(store, model, **options):
    judge(store, number := propose(store, model, **options))
    return number
