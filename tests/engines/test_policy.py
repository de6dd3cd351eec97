"""An engine's weights are those of the model that was named, or the gateway is told that they are not."""

import asyncio
import json
import shutil
from contextlib import ExitStack, aclosing, closing

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import save_file

from rolltap.config import GatewayConfig
from rolltap.engines import model_files, pool
from rolltap.engines.pool import remote_engines
from rolltap.errors import EngineError, SetupError
from tests.support import models
from tests.support.contract import collect, generation
from tests.support.rig import user
from tests.support.scripted import ScriptedEngine
from tests.support.scripted_vllm import ScriptedVLLM

HUB_NAME = "maker/Model-1B"
SETUPS = {
    "sglang": (ScriptedEngine, {"admin_key": "admin"}),
    "old sglang": (ScriptedEngine, {"admin_key": "admin", "release": "0.5.15"}),
    "router": (ScriptedEngine, {"router": True}),
    "vllm": (ScriptedVLLM, {"flags": {"runtime_lora_updating": True}}),
}
every_engine = pytest.mark.parametrize("kind", SETUPS)
servers = pytest.mark.parametrize("kind", ["sglang", "vllm"])
reloading = pytest.mark.parametrize("kind", ["sglang", "old sglang", "router"])


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start_engine(kind, model_path, **setup):
            engine, defaults = SETUPS[kind]
            tokenizer = models.tokenizer(models.SMOLLM2)
            return stack.enter_context(
                closing(engine(tokenizer, model_path=str(model_path), **defaults | setup))
            )

        yield start_engine


def save_model(folder, value=0, hidden_size=8):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": hidden_size}))
    weights = {"first": np.zeros(4, np.float32), "last": np.array([0, 0, 0, value], np.float32)}
    save_file(weights, folder / "model.safetensors")
    return folder


def save_adapter(folder, base, value=1, alpha=8):
    folder.mkdir(exist_ok=True)
    config = {"base_model_name_or_path": str(base), "lora_alpha": alpha}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {"base_model.model.q_proj.lora_A.weight": np.full(4, value, np.float32)},
        folder / "adapter_model.safetensors",
    )
    return folder


@pytest.fixture
def base(tmp_path):
    return save_model(tmp_path / "base")


@pytest.fixture
def adapter(tmp_path, base):
    return save_adapter(tmp_path / "adapter", base)


def connected(engines, model, **settings):
    """Connect as a gateway does, to a URL, a scripted engine or a list of those."""
    engines = engines if isinstance(engines, list) else [engines]
    if isinstance(engines[0], ScriptedEngine):
        engine_type = "vllm" if isinstance(engines[0], ScriptedVLLM) else "sglang"
        settings = {"engine_type": engine_type, "engine_admin_key": "admin"} | settings
    urls = tuple(getattr(engine, "url", engine) for engine in engines)
    return aclosing(remote_engines(GatewayConfig(model=str(model), engine=urls, **settings)))


async def described(engines, model, **settings):
    async with connected(engines, model, **settings) as engine:
        return await engine.describe()


async def adapter_sampled(server, engine):
    server.say("fine")
    await collect(engine, generation())
    request = server.ledger[-1].request
    return request.get("lora_path") or request.get("model")


@every_engine
async def test_another_model_is_an_error(start, kind, base, tmp_path):
    with pytest.raises(EngineError, match=f"serves other/Model-70B, and not {HUB_NAME}. Restart it"):
        await described(start(kind, "other/Model-70B"), HUB_NAME)
    # The user's word does not outrank the files.
    larger = save_model(tmp_path / "larger", hidden_size=16)
    with pytest.raises(EngineError, match=f"serves {larger}, which is not {base}"):
        await described(start(kind, larger), base, engine_model="base")


async def test_a_folder_that_cannot_be_read_is_judged_by_its_family(start, base):
    with pytest.raises(EngineError, match="serves /model, and not"):
        await described(start("sglang", "/model", model_type="qwen3"), base)
    assert "may not be" in (await described(start("sglang", "/model", model_type="llama"), base)).mismatch


def test_a_gateway_samples_nothing_from_another_model(make_rig):
    rig = make_rig(engine={"model_path": "other/Model-70B"})
    for response in (rig.http.get("/readyz"), rig.post({"messages": [user("go")]})):
        assert response.status_code == 502 and "serves other/Model-70B" in response.text
    assert rig.ledger == []


@every_engine
@pytest.mark.parametrize(
    "path",
    [HUB_NAME, "/mnt/model-1b/", "/mnt/maker--Model-1B", "/cache/hub/models--maker--Model-1B/snapshots/0a1b"],
)
async def test_the_same_model_is_known_under_another_path(start, kind, path):
    info = await described(start(kind, path), HUB_NAME)
    assert (info.model, info.version, info.mismatch) == (path, "default", None)


@every_engine
async def test_a_copy_is_known_by_its_weights_and_a_fine_tune_is_not_taken_for_one(
    start, kind, base, tmp_path
):
    assert (await described(start(kind, shutil.copytree(base, tmp_path / "copy")), base)).mismatch is None
    tuned = start(kind, save_model(tmp_path / "tuned/base", 1), name=str(base))
    for settings in ({}, {"engine_model": str(base)}):
        assert f"weights are not those of {base}" in (await described(tuned, base, **settings)).mismatch


async def test_a_hub_name_is_compared_by_the_files_in_the_cache(start, tmp_path, monkeypatch):
    engines = [
        start("sglang", save_model(tmp_path / name, value)) for value, name in enumerate(["a", "Model-1B"])
    ]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--maker--Model-1B"
    save_model(repository / "snapshots/0a1b")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0a1b")
    assert (await described(engines[0], HUB_NAME)).mismatch is None
    assert "weights are not those of" in (await described(engines[1], HUB_NAME)).mismatch


def test_large_and_sharded_weights_are_compared(base, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "_COMPARED_BYTES", 0)
    large = np.arange(100_000, dtype=np.float32)
    save_file({"first": large, "last": large}, base / "model.safetensors")
    sharded = save_model(tmp_path / "sharded")
    shards = {"first": "1.safetensors", "last": "2.safetensors"}
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save_file({"first": large}, sharded / shards["first"])
    assert model_files.compare(str(base), str(sharded)) == "unknown"
    for last, likeness in ((large, "same"), (np.append(large[:-1], np.float32(0)), "other weights")):
        save_file({"last": last}, sharded / shards["last"])
        assert model_files.compare(str(base), str(sharded)) == likeness
    (sharded / shards["last"]).write_bytes(b"not a header of safetensors")
    assert model_files.compare(str(base), str(sharded)) == "unknown"


@every_engine
async def test_a_mount_that_cannot_be_read_needs_the_users_word(start, kind, base):
    # The name of a folder proves nothing: every run has a `model`.
    mounted = start(kind, "/mnt/base", name="served")
    assert "pass --engine-model served" in (await described(mounted, base)).mismatch
    async with connected(mounted, base, engine_model="served") as engine:
        assert (await engine.describe()).mismatch is None
        assert await adapter_sampled(mounted, engine) is None
    assert (await described(start(kind, "/mnt/base", name=str(base)), base)).mismatch is None


@reloading
async def test_weights_from_disk_are_a_mismatch_unless_they_are_named(start, kind, base, tmp_path):
    server = start(kind, base, name=str(base))
    trained = save_model(tmp_path / "trained", 1)
    server.weights, server.version = str(trained), "3"
    info = await described(server, base)
    assert (info.model, info.version) == (str(trained), "3") and f"Restart it with {base}" in info.mismatch
    assert (await described(server, shutil.copytree(trained, tmp_path / "output"))).mismatch is None
    # A run deletes what it published.
    shutil.rmtree(trained)
    assert f"replaced by those of {trained}" in (await described(server, base)).mismatch


@every_engine
async def test_weights_that_were_sent_are_a_mismatch(start, kind, base):
    server = start(kind, base)
    server.version = "7"
    assert "updated to version 7" in (await described(server, base, engine_model="base")).mismatch


async def test_a_version_that_it_was_started_with_is_no_update(start, base):
    server = start("sglang", base, flags={"weight_version": "v2"})
    server.version = "v2"
    assert (await described(server, base)).mismatch is None


@pytest.mark.parametrize("release", ["1.0.1", "0.5.15"])
@pytest.mark.parametrize("engine_model", [None, "base"])
def test_a_gateway_goes_on_while_a_trainer_updates_its_engine(make_rig, release, engine_model):
    rig = make_rig(engine={"model_path": models.SMOLLM3, "release": release}, engine_model=engine_model)
    for version in ("default", "1", "2"):
        if version != "default":
            rig.engine.weights, rig.engine.version = f"/runs/r/published/{version}", version
        # Before 1.0, an update leaves no trace of the name that a new gateway would be given.
        if version == "2" and not (engine_model and release == "0.5.15"):
            rig.stop()
            rig.start()
        rig.http.get("/readyz").raise_for_status()
        rig.say("fine")
        rig.chat([user("go")], f"s-{version}")
        assert [span["version"] for span in rig.rows(f"s-{version}")[0]["versions"]] == [version]
    assert not any("lora_path" in entry.request for entry in rig.ledger)


@servers
async def test_an_adapter_is_chosen_by_its_weights(start, kind, base, adapter, tmp_path):
    paths = {
        "other": save_adapter(tmp_path / "other", base, 2),
        "scaled": save_adapter(tmp_path / "scaled", base, alpha=16),
        "copy": shutil.copytree(adapter, tmp_path / "copy"),
    }
    server = start(
        kind, base, adapters=tuple(paths), adapter_paths={name: str(paths[name]) for name in paths}
    )
    async with connected(server, adapter) as engine:
        assert await adapter_sampled(server, engine) == "copy"
        info = await engine.describe()
    assert (info.model, info.mismatch, info.warnings, server.setup.adapters) == (
        "copy",
        None,
        (),
        tuple(paths),
    )
    assert (
        "whose weights are not those of" in (await described(server, adapter, engine_model="other")).mismatch
    )
    with pytest.raises(EngineError, match="without the adapter"):
        await described(server, adapter, engine_model="base")


@servers
async def test_an_adapter_is_loaded_once_and_anew_when_it_changes(start, kind, base, adapter):
    server = start(kind, base)
    infos = await asyncio.gather(*(described(server, adapter) for _ in range(3)))
    [name] = server.setup.adapters
    assert {info.model for info in infos} == {name} and server.setup.adapter_paths[name] == str(adapter)
    assert (await described(server, base)).warnings == ()

    save_adapter(adapter, base, 2)
    async with connected(server, adapter) as engine:
        assert await adapter_sampled(server, engine) == server.setup.adapters[1] != name


@pytest.mark.parametrize(
    ("kind", "setup", "settings", "message"),
    [
        ("sglang", {"admin_key": None}, {}, r"lacks the adapter.*\(403.*--lora-paths policy="),
        ("sglang", {"admin_key": "another"}, {}, "refused the key.*--engine-admin-key"),
        ("sglang", {"cannot_read": True, "adapters": ("a",)}, {}, "who can read.*--engine-model from: a"),
        ("vllm", {"flags": {}}, {}, r"lacks the adapter.*\(404.*--lora-modules policy="),
        ("router", {"adapters": ("a",)}, {}, "is a router.*--engine-model"),
        ("router", {"adapters": ("a",)}, {"engine_model": "b"}, "Cannot sample from the adapter 'b'"),
    ],
)
async def test_an_adapter_that_cannot_be_had_is_an_error(
    start, base, adapter, kind, setup, settings, message
):
    server = start(kind, base, **setup)
    with pytest.raises(EngineError, match=message):
        await described(server, adapter, **settings)
    assert server.ledger == []


@servers
async def test_an_adapter_that_a_server_would_misread_is_refused_unless_it_is_merged(
    start, kind, base, adapter, tmp_path
):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    server = start(kind, base)
    with pytest.raises(SetupError, match=r"it sets use_dora.*rolltap merge-adapter"):
        await described(server, adapter)
    assert server.setup.adapters == ()
    merged = start(kind, save_model(tmp_path / "merged", 1))
    assert (await described(merged, adapter, engine_model="base")).mismatch is None


async def test_an_adapter_needs_its_own_base(start, adapter, tmp_path):
    with pytest.raises(EngineError, match="serves other/Model-70B"):
        await described(start("sglang", "other/Model-70B"), adapter)
    merged = start("sglang", save_model(tmp_path / "merged", 1))
    assert "weights are not those of" in (await described(merged, adapter)).mismatch
    async with connected(merged, adapter, engine_model="base") as engine:
        assert (await engine.describe()).mismatch is None
        assert await adapter_sampled(merged, engine) is None


async def test_every_engine_of_a_pool_is_checked(start, base, adapter):
    first, second = start("sglang", base), start("sglang", base)
    info = await described([first, second], adapter)
    assert first.setup.adapters == second.setup.adapters == (info.model,) and info.mismatch is None
    second.version = "7"
    info = await described([first, second], base)
    assert info.version == "default, 7" and second.url in info.mismatch
    with pytest.raises(EngineError, match="other/Model-70B"):
        await described([first, start("sglang", "other/Model-70B")], base)


async def test_an_engine_that_comes_back_with_other_weights_joins_only_a_pool_in_training(
    start, base, monkeypatch, caplog
):
    monkeypatch.setattr(pool, "_PROBE_SECONDS", 0)
    steady, gone = start("sglang", base), start("sglang", base)
    gone.close()
    async with connected([steady, gone], base) as engines, asyncio.timeout(60):
        await engines.describe()
        looks = asyncio.Queue()
        identity = ScriptedEngine._identity
        loop = asyncio.get_running_loop()

        def noting(server):
            if server is not steady:
                loop.call_soon_threadsafe(looks.put_nowait, None)
            return identity(server) | ({} if server is steady else {"weight_version": "7"})

        monkeypatch.setattr(ScriptedEngine, "_identity", noting)
        start("sglang", base, port=gone.port)
        for _ in range(10):
            await looks.get()
        assert "is back" not in caplog.text
        steady.version = "7"
        while "is back" not in caplog.text:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
