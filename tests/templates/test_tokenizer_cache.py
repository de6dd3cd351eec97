"""A start that finds its tokenizer in the cache behaves as one that does not."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

from rolltap.chat import ChatRequest, Message
from rolltap.templates import loading, tokenizer_cache, vocabulary
from rolltap.templates.probe import samples
from rolltap.utils.cache import DiskCache
from tests.support import conformance, models

TEXT = "It's naïve  1234 日本語 🧭\r\n<|im_end|> <tool_call>"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/rolltap/tokenizers"


@pytest.fixture
def loads(monkeypatch):
    """The models that transformers was asked for."""
    asked = []

    def load(model):
        asked.append(model)
        return loading._from_transformers(model)

    monkeypatch.setattr(loading, "load_tokenizer", lambda model: tokenizer_cache.cached(model, load))
    return asked


@pytest.fixture
def model(tmp_path):
    source = models.trl_template("qwen3").read_text()
    conformance.save_model(source, tmp_path / "model", chat_template=source)
    return tmp_path / "model"


def start(model, chat_template=None):
    """Load a template, and return all that a gateway takes from it."""
    template = loading.load_template(str(model), chat_template)
    inputs = samples.PLAIN if template.no_tools else samples.TOOLS
    words, output = template.vocabulary, template.output_format
    return {
        "ids": template.build_appended(ChatRequest([Message("user", TEXT)], inputs), None, 0).ids,
        "tokenizer": words.to_json(),
        "digests": (words.digest, template.digest),
        "stop_ids": output.stop_ids,
        "format": (output.reasoning, output.calls and output.calls.write([("f", {"a": 1})])),
        "window": template.renderer.traits.window,
    }


def edit(path, change):
    """Change a JSON file, and put its time back."""
    before = path.stat()
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_later_start_is_like_the_first(model, loads):
    assert start(model) == start(model)
    assert len(loads) == 1


@pytest.mark.real
@pytest.mark.parametrize("name", [models.SMOLLM2, models.SMOLLM3, models.GRANITE])
def test_a_later_start_of_a_hub_model_is_like_the_first(name, loads):
    assert start(name) == start(name)
    assert len(loads) == 1


@pytest.mark.real
def test_a_later_start_does_not_import_transformers(model, loads):
    start(model)
    program = (
        "import sys, rolltap.server.server as server; "
        f"server.load_template({str(model)!r}); sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.real
def test_a_hub_models_new_commit_and_late_download_are_noticed(model, loads, tmp_path, monkeypatch):
    hub, name = tmp_path / "hub", "made-up/model"
    repository = hub / "models--made-up--model"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def commit(digit):
        snapshot = shutil.copytree(model, repository / "snapshots" / (digit * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(snapshot.name)
        return snapshot

    (model / "config.json").write_text('{"model_type": "llama"}')
    commit("1")
    first = start(name)
    assert (start(name), len(loads)) == (first, 1)
    change_template(model)
    snapshot = commit("2")
    assert start(name)["ids"] != first["ids"]
    add_stop_token(snapshot)
    assert start(name)["stop_ids"] == first["stop_ids"] | {5}


def lose_merges(model):
    edit(model / "tokenizer.json", lambda content: content["model"].update(merges=[]))


def change_template(model):
    path = model / "chat_template.jinja"
    path.write_text("Hello. " + path.read_text())


def add_stop_token(model):
    (model / "generation_config.json").write_text('{"eos_token_id": [5]}')


@pytest.mark.real
@pytest.mark.parametrize("change", [lose_merges, change_template, add_stop_token])
def test_an_edited_model_is_noticed(model, loads, folder, change):
    before = start(model)
    change(model)
    after = start(model)
    shutil.rmtree(folder)
    assert before != after == start(model)


@pytest.mark.real
def test_an_adapters_edited_base_is_noticed(model, loads, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(model)}))
    before = start(adapter)
    change_template(model)
    assert before != start(adapter) == start(model)


@pytest.mark.real
def test_the_template_of_a_flag_is_read_at_every_start(model, loads):
    before = start(model)
    assert start(model, models.trl_template("qwen2_5"))["digests"] != before["digests"]
    assert (start(model), len(loads)) == (before, 1)


@pytest.mark.real
def test_another_library_or_other_code_does_not_use_the_entry(model, loads, monkeypatch, tmp_path):
    code = tmp_path / "loading.py"
    code.write_text("one")
    monkeypatch.setattr(tokenizer_cache, "_OWN_CODE", [code])
    start(model)
    code.write_text("two")
    start(model)
    monkeypatch.setattr(tokenizer_cache, "version", lambda library: "0")
    start(model)
    assert len(loads) == 3


@pytest.mark.real
def test_files_that_change_while_they_are_read_are_not_kept(model, folder):
    def load(name):
        change_template(model)
        return loading._from_transformers(name)

    tokenizer_cache.cached(str(model), load)
    assert not folder.exists()


@pytest.mark.real
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"assistant", b"assistent")],
)
def test_a_damaged_entry_is_replaced(model, loads, folder, damage):
    first = start(model)
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert first == start(model) == start(model)
    assert len(loads) == 2


@pytest.mark.real
def test_a_tokenizer_that_json_does_not_preserve_is_not_taken_from_the_cache(model):
    def load(name):
        loaded = loading._from_transformers(name)
        loaded.vocabulary._tokenizer.encode_special_tokens = True
        return loaded

    first, later = (tokenizer_cache.cached(str(model), load).vocabulary.encode(TEXT) for _ in range(2))
    assert first == later != loading._from_transformers(str(model)).vocabulary.encode(TEXT)


@pytest.mark.real
def test_a_cache_that_cannot_be_written_is_done_without(model, loads, tmp_path):
    # Permissions would not stop root.
    (tmp_path / "cache").touch()
    assert start(model) == start(model)
    assert len(loads) == 2


def test_the_entries_used_last_are_kept(folder):
    cache = DiskCache(folder.name, size=2)
    for age, key in enumerate("ab"):
        cache.put(key, key.encode())
        os.utime(folder / key, (age, age))
    cache.get("a")
    cache.put("c", b"c")
    assert [cache.get(key) for key in "abc"] == [b"a", None, b"c"]


@pytest.mark.real
def test_only_a_busy_vocabulary_loads_the_faster_encoder(monkeypatch):
    monkeypatch.setattr(vocabulary, "BUSY_CHARACTERS", 10 * len(TEXT))
    words = loading._from_transformers(models.SMOLLM2).vocabulary
    results, accelerate = [], words.accelerate
    monkeypatch.setattr(words, "accelerate", lambda: results.append(accelerate()))
    words.accelerate_when_busy()
    [thread] = words._accelerators
    encoded = [words.encode(TEXT) for _ in range(9)]
    assert thread.ident is None
    encoded += [words.encode(TEXT) for _ in range(9)]
    thread.join()
    assert results == [True]
    assert encoded == [words.encode(TEXT)] * 18
