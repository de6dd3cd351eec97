"""Full weights load exactly without being widened, and are written in parts under their original names."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rolltap.engines.embedded import models
from rolltap.errors import SetupError
from rolltap_trainers.local import checkpoints
from rolltap_trainers.local.policy import Policy
from tests.support import families
from tests.support.updates import config_of, forked_rows

pytestmark = pytest.mark.real


@pytest.fixture(autouse=True)
def a_part_for_each_layer(monkeypatch):
    monkeypatch.setattr(checkpoints, "_PART_VALUES", 1)


def saved_weights(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def save_mixed(family, folder):
    """Save a model whose config and matrices are in bfloat16, and whose vectors need float32."""
    families.save_tiny(family, folder)
    weights = {
        name: value.bfloat16() if value.dim() > 1 else value + 1e-4
        for name, value in saved_weights(folder).items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    return str(folder)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_loads_exactly_and_is_written_as_transformers_would(tmp_path, family):
    base = save_mixed(family, tmp_path / "base")
    mapped, widened = models.load_mapped(base), models.load_base(base, torch.float32)
    assert type(mapped) is type(widened)
    assert mapped.get_input_embeddings().weight.dtype == torch.bfloat16

    policy = Policy(config_of(base, lora_rank=0))
    ids = torch.arange(5, 25)[None]
    for model in (policy._model, policy.sampling_model):
        assert model(ids).logits.equal(widened(ids).logits)

    policy.export(tmp_path / "out")
    widened.save_pretrained(tmp_path / "whole")
    written, expected = saved_weights(tmp_path / "out"), saved_weights(tmp_path / "whole")
    assert written.keys() == expected.keys() == saved_weights(tmp_path / "base").keys()
    assert all(value.equal(expected[name]) for name, value in written.items())
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    assert models.load_base(str(tmp_path / "out"), "auto")(ids).logits.equal(widened(ids).logits)


def test_the_config_gives_the_precision_of_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "compute_dtype", lambda: torch.bfloat16)
    monkeypatch.setattr(models, "copy_processor", lambda *_: None)
    policy = Policy(config_of(families.save_tiny("qwen3_vl", tmp_path / "base"), lora_rank=0))
    for write, dtype in ((policy.save, "bfloat16"), (policy.export_with_tokenizer, "float32")):
        write(folder := tmp_path / dtype)
        config = json.loads((folder / "config.json").read_text())
        assert {config["dtype"], config["text_config"]["dtype"], config["vision_config"]["dtype"]} == {dtype}
        assert {value.dtype for value in saved_weights(folder).values()} == {getattr(torch, dtype)}


def test_a_checkpoint_in_parts_is_a_model_and_needs_every_part_to_resume(tmp_path):
    config = config_of(families.save_tiny("qwen3", tmp_path / "base"), lora_rank=0)
    policy = Policy(config)
    policy.step([forked_rows(0)])
    policy.save(checkpoint := tmp_path / "checkpoint")
    started = Policy(config.update(model=str(checkpoint))).weights()
    assert all(value.equal(started[name]) for name, value in policy.weights().items())
    (checkpoint / "state-2.pt").unlink()
    with pytest.raises(SetupError, match=r"state-2\.pt is missing"):
        Policy(config).restore(checkpoint)


def test_an_earlier_result_leaves_no_weights_behind(tmp_path, monkeypatch):
    config = config_of(families.save_tiny("qwen3", tmp_path / "base"), lora_rank=0)
    for number, values in enumerate((1 << 30, 1, 1 << 30)):
        monkeypatch.setattr(checkpoints, "_PART_VALUES", values)
        policy = Policy(config)
        for folder in ("reused", str(number)):
            policy.export(tmp_path / folder)
        reused, fresh = (
            {path.name for path in Path(tmp_path, name).iterdir()} for name in ("reused", str(number))
        )
        assert reused == fresh
