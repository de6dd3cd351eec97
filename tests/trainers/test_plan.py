"""The memory plan, for GPUs that are described and not present. tests/real checks it against torch."""

import re
import shlex
from contextlib import asynccontextmanager, closing
from functools import cache
from unittest.mock import patch

import pytest
from aiohttp import web

from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers import gap
from rolltap_trainers.local import plan as planning
from rolltap_trainers.local import sglang_process
from rolltap_trainers.local.footprint import Shape
from rolltap_trainers.local.loading import lora_parameters
from rolltap_trainers.local.placement import GB, Cards, gpus_for_servers
from rolltap_trainers.local.policy import Policy
from tests.support import families, models
from tests.support.commands import invoke
from tests.support.qwen3 import qwen3
from tests.support.scripted import ScriptedEngine
from tests.support.updates import config_of, row_of


@pytest.fixture(scope="module")
def shape_of(tmp_path_factory):
    @cache
    def read(size, read=Shape.read):
        folder = tmp_path_factory.mktemp("config")
        qwen3(size).save_pretrained(folder)
        return read(str(folder))

    return read


@pytest.fixture
def plan(shape_of, monkeypatch):
    """Return a function that plans for a Qwen3 of some size."""
    monkeypatch.setattr(Shape, "read", shape_of)
    # An adapter of a dense model has all its linear layers, and PEFT is slow to say so.
    monkeypatch.setattr(planning, "lora_parameters", lambda size, _: shape_of(size).lora_parameters)

    def plan(size, gigabytes, cards=1, engine="sglang", lora_rank=16, taken=0, **settings):
        config = TrainConfig(backend=Local()).update(
            model=size, engine=(engine,) if engine else (), **settings
        )
        flags = sglang_process.user_flags(config.driver.server)
        return planning.make_plan(config, lora_rank, flags, Cards(cards, gigabytes * GB, taken * GB))

    return plan


def fraction_of(plan):
    return float(plan.sglang_flags[plan.sglang_flags.index("--mem-fraction-static") + 1])


def test_a_shape_has_the_published_number_of_parameters(shape_of):
    assert shape_of("8B").parameters == 8_190_735_360
    assert shape_of("1.7B").parameters == 1_720_574_976


@pytest.mark.parametrize("row", [1000, 32000])
@pytest.mark.parametrize(("size", "gigabytes"), [("8B", 80), ("1.7B", 24)])
def test_one_card_holds_the_learner_and_sglang(plan, shape_of, size, gigabytes, row):
    chosen = plan(size, gigabytes, max_length=row)
    assert f"Rows: up to {row:,} tokens.\n" in chosen.summary
    assert chosen.config.backend.gradient_checkpointing is (row == 32000)
    assert chosen.releases_cache and chosen.sglang_flags[:2] == ("--dtype", "bfloat16")
    weights = 2 * shape_of(size).parameters
    share = fraction_of(chosen) * gigabytes * GB
    assert weights + row * shape_of(size).cache_bytes < share < gigabytes * GB * 5 / 6 - weights


def test_with_no_limit_on_rows_it_plans_for_the_models_window(plan):
    backend = plan("8B", 80).config.backend
    assert backend.gradient_checkpointing and backend.micro_batch_tokens == Local().micro_batch_tokens
    assert not plan("1.7B", 200, engine=None).config.backend.gradient_checkpointing
    assert plan("1.7B", 200, engine=None, gradient_checkpointing=True).config.backend.gradient_checkpointing


def test_a_tight_card_gets_smaller_micro_batches_and_says_which_rows_fit(plan):
    chosen = plan("8B", 22, engine=None, micro_batch_tokens=16384)
    tokens = chosen.config.backend.micro_batch_tokens
    assert 2048 <= tokens < 16384 and f"--max-length {tokens} prevents" in chosen.summary
    plan("8B", 22, engine=None, max_length=tokens)
    with pytest.raises(SetupError, match=f"--max-length {tokens}\n"):
        plan("8B", 22, engine=None, max_length=tokens + 256)


@pytest.mark.parametrize(
    ("size", "gigabytes", "settings", "replicates"),
    [
        ("8B", 80, {}, True),
        ("1.7B", 80, {"lora_rank": 0}, True),
        ("8B", 80, {"lora_rank": 0}, False),
        # Replicas would fit here, but only with shorter rows than the model's window.
        ("8B", 32, {}, False),
        ("8B", 32, {"max_length": 4096}, True),
    ],
)
def test_it_replicates_unless_shards_have_room_for_longer_rows(plan, size, gigabytes, settings, replicates):
    chosen = plan(size, gigabytes, cards=4, gpus=4, engine="http://app", **settings)
    assert chosen.config.backend.replicates is replicates
    assert f"Learner: {'replicated on' if replicates else 'sharded over'} 4 GPUs" in chosen.summary


def test_a_stretched_micro_batch_is_counted_or_prevented(plan):
    def room_and_peak(gigabytes, **settings):
        chosen = plan("8B", gigabytes, engine=None, **settings)
        return chosen.config.backend.room_tokens, re.search(r"up to ([\d.]+) GB", chosen.summary)[1]

    assert room_and_peak(80, max_context=16000) == room_and_peak(80, max_length=20000)
    room, _ = room_and_peak(24)
    assert f"Rows: up to {room:,} tokens." in plan("8B", 24, engine=None).summary


@pytest.mark.real
def test_the_policy_stretches_no_further_than_the_plan_allows(tmp_path):
    config = config_of(families.save_tiny("qwen3", tmp_path), micro_batch_tokens=10, max_context=100)
    planned = planning.make_plan(config, 16, None, Cards(1, 80 * GB)).config
    rows = [row_of([3] * 95 + [number] * 5, 95) for number in range(4, 8)]
    assert Policy(planned).step([rows]).computed_tokens == 115
    assert Policy(planned.update(room_tokens=105)).step([rows]).computed_tokens == 2 * 105


@pytest.mark.real
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gpt_oss"])
@pytest.mark.parametrize("engine", [(), ("sglang",)])
def test_it_counts_the_adapter_that_is_trained(tmp_path, family, engine):
    config = config_of(families.save_tiny(family, tmp_path / "base"), engine=engine, lora_rank=4)
    policy = Policy(config)
    trained = sum(value.numel() for value in policy.weights().values())
    with patch.object(planning, "Footprint", wraps=planning.Footprint) as footprint:
        planning.make_plan(config, 4, None, Cards(1, 80 * GB))
    assert 4 * footprint.call_args.args[0].lora_parameters == trained
    policy.export(tmp_path / "adapter")
    assert 4 * lora_parameters(str(tmp_path / "adapter"), None) == trained


def test_an_engine_that_samples_during_updates_keeps_a_smaller_cache(plan):
    waiting, overlapping = plan("8B", 80), plan("8B", 80, max_staleness=1)
    assert not overlapping.releases_cache and "--enable-memory-saver" not in overlapping.sglang_flags
    assert fraction_of(overlapping) < fraction_of(waiting)


def test_servers_on_their_own_cards_choose_their_own_share(plan):
    chosen = plan("32B", 80, cards=7, gpus=4, engine="sglang --tp-size 2")
    assert (chosen.sglang_flags, chosen.releases_cache) == (("--dtype", "bfloat16"), False)
    assert "SGLang: 1 x 2 GPUs" in chosen.summary and "Unused: 1 GPU." in chosen.summary


def test_the_users_share_is_kept(plan):
    assert (
        "--mem-fraction-static" not in plan("8B", 80, engine="sglang --mem-fraction-static=0.4").sglang_flags
    )


@pytest.mark.parametrize(
    ("size", "gigabytes", "settings", "remedy", "change"),
    [
        ("8B", 24, {}, "Leaving out --engine", {"engine": None}),
        ("8B", 80, {"lora_rank": 0}, "--lora-rank 16", {"lora_rank": 16}),
        ("8B", 80, {"engine": "http://app", "taken": 66}, "Stopping the other programs", {"taken": 0}),
        ("8B", 80, {"teacher": "32B"}, "--teacher on another machine", {"teacher": "http://teacher"}),
        ("1.7B", 24, {"max_length": 32000, "max_staleness": 1}, "--max-staleness 0", {"max_staleness": 0}),
        ("8B", 80, {"engine": "sglang --mem-fraction-static 0.1"}, "Leaving out --mem", {"engine": "sglang"}),
        ("32B", 80, {"cards": 2}, None, None),
    ],
)
def test_what_cannot_fit_is_refused_and_each_remedy_fits(plan, size, gigabytes, settings, remedy, change):
    with pytest.raises(SetupError, match="does not fit") as refusal:
        plan(size, gigabytes, **settings)
    message = str(refusal.value)
    if remedy:
        assert remedy in message
        plan(size, gigabytes, **settings | change)
    gpus, engine, cards = re.search(r'--gpus (\d)(?: --engine "(.*)")?, on (\d)', message).groups()
    layout = {"gpus": int(gpus), "cards": int(cards)} | ({"engine": engine} if engine else {})
    plan(size, gigabytes, **settings | layout)
    larger = int(re.search(r"(\d+) GB$", message)[1])
    plan(size, larger, **settings)
    with pytest.raises(SetupError):
        plan(size, larger - 1, **settings)


def test_quantised_weights_are_never_refused(tmp_path):
    qwen3("32B", num_hidden_layers=1, quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    config = TrainConfig(backend=Local()).update(model=str(tmp_path), engine=("sglang",))
    chosen = planning.make_plan(config, 16, [], Cards(1, GB))
    assert chosen.config.backend.gradient_checkpointing and fraction_of(chosen) == 0.4


@pytest.mark.parametrize(
    ("visible", "learning", "flags", "expected"),
    [
        ("", 1, "--tp-size 2", [""]),
        ("3", 1, "", ["3"]),
        ("01", 2, "", ["0", "1"]),
        ("01", 2, "--tp=2", ["01"]),
        ("0123", 2, "--tpot 3", ["2", "3"]),
        ("01234567", 4, "--tp-size 2", ["45", "67"]),
        ("01234567", 1, "--tensor-parallel-size 2 --dp-size 2", ["1234"]),
        ("01234", 1, "--tp 2 --dp 2 --enable-dp-attention", ["12", "34"]),
        ("012", 1, "--pp-size 2", ["12"]),
    ],
)
def test_each_server_gets_the_gpus_that_its_flags_need(visible, learning, flags, expected):
    placements, _ = gpus_for_servers(list(visible), learning, shlex.split(flags))
    assert list(map("".join, placements)) == expected


@pytest.mark.parametrize(("given", "planned"), [(4096, 1024), (100, 100)])
def test_a_cpu_gets_small_micro_batches(given, planned):
    config = TrainConfig(backend=Local()).update(model="any", micro_batch_tokens=given)
    assert planning.make_plan(config, 16, None, None).config.backend.micro_batch_tokens == planned


def test_a_dry_run_needs_only_the_config_and_writes_nothing(command, tmp_path, monkeypatch):
    qwen3("8B", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    command += ["--model", tmp_path / "model", "--engine", "sglang", "--dry-run"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "no GPU" in invoke(*command)
    assert "on 1 GPU of 80 GB" in invoke(*command, "--gpu-memory", 80)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert "SGLang: 2 x 1 GPU, apart" in invoke(*command, "--gpu-memory", 80)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-memory 80", "no effect without --dry-run"),
        ("--gpu-memory 80 --dry-run --backend verl", "cannot honour --gpu-memory"),
        ("--gpu-memory 80 --dry-run --engine 'sglang --tp-size 2'", "ask for 2 GPUs, and it has 1"),
        ("--dry-run --engine 'sglang --tp-size two'", "Cannot read the flags"),
        ("--gpu-memory 80 --dry-run --gpus 3 --engine 'sglang --tp-size 3'", "must divide"),
        ("--dry-run --engine 'sglang --dp-size 0'", "1 or more"),
        ("--gpu-memory 1 --dry-run", "does not fit"),
    ],
)
def test_bad_flags_are_refused(command, flags, message, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SetupError, match=message):
        invoke(*command, *shlex.split(flags))


class Sleeping(ScriptedEngine):
    """This server notes the requests that free and restore its cache, and those that need the cache."""

    def __init__(self, status=200):
        self.events, self._status = [], status
        flags = {"enable_lora": True, "max_lora_rank": 16}
        super().__init__(models.tokenizer(models.SMOLLM2), admin_key="admin", flags=flags)

    def _routes(self):
        routes = [web.post(f"/{verb}_memory_occupation", self._occupy) for verb in ("release", "resume")]
        return super()._routes() + routes

    async def _occupy(self, request):
        assert await request.json() == {"tags": ["kv_cache"]}
        assert request.headers["Authorization"] == "Bearer admin"
        return web.Response(status=self._status)

    @web.middleware
    async def _authorize(self, request, handler):
        if re.search("generat|occupation", request.path) and self.events[-1:] != [request.path]:
            self.events.append(request.path)
        return await super()._authorize(request, handler)


@pytest.fixture
def train_beside(command, monkeypatch, shared_tokenizer):
    """Return a function that trains with this server in the place of one that is started on the same GPU."""

    def train_beside(server):
        @asynccontextmanager
        async def launched(config, lora_rank, flags, logs):
            server.events.append(flags)
            yield config.driver.server.update(engine=(server.url,), engine_admin_key="admin")

        def noting(policy, minibatches, step=Policy.step):
            server.events.append("update")
            return step(policy, minibatches)

        monkeypatch.setattr(Cards, "find", lambda _: Cards(1, 24 * GB))
        monkeypatch.setattr(sglang_process, "program", lambda: "sglang")
        monkeypatch.setattr(sglang_process, "launched", launched)
        monkeypatch.setattr(Policy, "step", noting)
        server.say(*["a", "x", "x"] * 8)
        return invoke(
            *command, "--engine", "sglang --dtype half", "--steps", 2, "--val-size", 0, "--keep-uniform"
        )

    return train_beside


@pytest.mark.real
def test_sglang_frees_its_cache_for_each_update(train_beside, monkeypatch):
    # The scripted engine makes its logprobs up.
    monkeypatch.setattr(gap, "MAX_ROUNDING_GAP", float("inf"))
    with closing(Sleeping()) as server:
        assert "Memory plan for" in train_beside(server)
    flags, *events = server.events
    assert flags[-3:] == ["--enable-memory-saver", "--dtype", "half"]
    release = ["/pause_generation", "/release_memory_occupation"]
    assert (
        events == ["/generate", *release, "update", "/resume_memory_occupation", "/continue_generation"] * 2
    )


@pytest.mark.real
def test_no_update_begins_if_sglang_keeps_its_cache(train_beside):
    with closing(Sleeping(status=400)) as server, pytest.raises(SetupError, match="failed at /release"):
        train_beside(server)
    assert "update" not in server.events
