"""The embedded engine's batches of hybrid models, its use of memory, and its sampling masks."""

import asyncio
import threading
from contextlib import aclosing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from msgspec import structs

from rolltap.engines.base import Generation, join_chunks
from rolltap.engines.embedded import caches, memory, token_sampler
from rolltap.engines.embedded import engine as engine_module
from rolltap.engines.embedded.caches import Prompt, measure_cost, new_batch
from rolltap.engines.embedded.engine import EmbeddedEngine
from rolltap.errors import EngineError
from rolltap.sampling import Sampling
from tests.support.families import FAMILIES, VOCABULARY, tiny_config

real = pytest.mark.real
DENSE = FAMILIES["llama"]
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
OTHER_MODELS = {
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": FAMILIES["qwen3_5_moe"]["text_config"] | {"rope_parameters": None},
    "bamba": DENSE | MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": DENSE | MAMBA | {"mamba_d_ssm": 128},
    "jamba": DENSE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2},
}
HYBRIDS = ["lfm2", "qwen3_next", "qwen3_5", "qwen3_5_moe", "granitemoehybrid"]


def tiny(family="llama", **changes):
    if family in FAMILIES:
        config = tiny_config(family, **changes)
    else:
        config = transformers.AutoConfig.for_model(family, **OTHER_MODELS[family])
    has_vision = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    for name, parameter in model.named_parameters():
        # A state that fades slowly shows any token that was lost or read twice.
        if name.endswith("A_log"):
            parameter.data.fill_(-4)
    return model


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 124, count).tolist()


def request(prompt, max_tokens=4, **sampling):
    sampling = Sampling(**{"temperature": 1, "seed": 0} | sampling, max_tokens=max_tokens)
    return Generation("", np.array(prompt, np.int32), sampling, frozenset())


@contextmanager
def passes(model, check=lambda rows, width: None):
    """Record the rows and new tokens of each pass, and give its rows and padded length to `check`."""
    shapes = []

    def record(_, __, inputs):
        shapes.append(tuple(inputs["input_ids"].shape))
        check(*inputs.get("attention_mask", inputs["input_ids"]).shape)

    with model.register_forward_pre_hook(record, with_kwargs=True):
        yield shapes


async def reply(engine, generation):
    return join_chunks([chunk async for chunk in engine.generate(generation)])


async def together(engine, generations):
    """Hold the engine's thread until all the generations are in its queue. This drops its prefixes."""
    queued = threading.Event()
    holding = asyncio.create_task(engine.update(queued.wait, "0"))
    replies = asyncio.gather(*(reply(engine, one) for one in generations), return_exceptions=True)
    await asyncio.sleep(0)
    queued.set()
    await holding
    return await replies


async def run(model, generations):
    async with aclosing(EmbeddedEngine(model, None)) as engine:
        return await together(engine, generations)


@torch.inference_mode()
def plain_logprobs(model, prompt, ids):
    logits = model(input_ids=torch.tensor([[*prompt, *ids]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def assert_exact(model, generations, replies):
    for generation, chunk in zip(generations, replies, strict=True):
        expected = plain_logprobs(model, generation.prompt.tolist(), chunk.ids)
        assert len(chunk.ids) == generation.sampling.max_tokens
        assert chunk.logprobs == pytest.approx(expected[range(len(chunk.ids)), chunk.ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["lfm2", *(pytest.param(name, marks=real) for name in HYBRIDS[1:])])
async def test_a_hybrid_model_computes_a_prompt_once_and_decodes_in_one_batch(family):
    model, prompt = tiny(family), tokens(20)
    group = [request(prompt, seed=seed) for seed in range(16)]
    async with aclosing(EmbeddedEngine(model, None)) as engine:
        with passes(model) as shapes:
            replies = await together(engine, group)
            # The first pass measures the cache.
            assert shapes == [(1, 1), (1, 20), (16, 1), (16, 1), (16, 1)]
            shapes.clear()
            later = [request(prompt, 1), request([*prompt, *replies[3].ids, 5, 6], 1)]
            replies += [await reply(engine, one) for one in later]
            assert shapes == [(1, 3)]
    assert_exact(model, group + later, replies)


@real
@pytest.mark.parametrize("family", HYBRIDS)
async def test_a_hybrid_model_computes_instructions_once_for_prompts_that_differ(family):
    model, instructions = tiny(family), tokens(40)
    generations = [request([*instructions, *[extra] * extra], 2) for extra in (3, 9, 0, 1)]
    with passes(model) as shapes:
        replies = await run(model, generations)
    assert shapes[1:] == [(1, 40), (1, 3), (1, 9), (1, 1), (4, 1)]
    assert_exact(model, generations, replies)


@torch.inference_mode()
def assert_exact_as_rows_join_and_leave(model):
    random = np.random.default_rng(0)
    batch, rows, seen = new_batch(model), [], [tokens(40)]

    def check(sequences, logits):
        for ids, row in zip(sequences, logits, strict=True):
            expected = plain_logprobs(model, ids, [0])[0]
            assert row.log_softmax(-1).allclose(expected, atol=1e-4)

    for turn in range(4):
        earlier = seen[random.integers(len(seen))]
        prompts = [tokens(1 + turn, turn), earlier, earlier + tokens(1 + 5 * turn), [*earlier[:35], 7]]
        check(prompts, batch.add([Prompt(np.array(ids, np.int32), ()) for ids in prompts]))
        rows += prompts
        for _ in range(turn % 3):
            sampled = random.integers(3, 124, len(rows)).tolist()
            rows = [[*ids, token] for ids, token in zip(rows, sampled, strict=True)]
            check(rows, batch.step(sampled))
        seen += rows
        kept = sorted(random.choice(len(rows), 2, replace=False).tolist())
        batch.keep(kept)
        rows = [rows[row] for row in kept]
    return batch


@real
@pytest.mark.parametrize("family", [*HYBRIDS, "gemma3_text", "gemma4_text", "gpt_oss"])
def test_logprobs_stay_exact_as_rows_join_and_leave(family, monkeypatch):
    monkeypatch.setattr(caches, "_PREFILL_TOKENS", 16)
    batch = assert_exact_as_rows_join_and_leave(tiny(family))
    assert type(batch) is (caches.HybridBatch if family in HYBRIDS else caches.PaddedBatch)


@real
def test_every_hybrid_model_that_is_batched_is_tested():
    assert {tiny(family).config.get_text_config().model_type for family in HYBRIDS} == {*caches.HYBRID_TYPES}


@real
@pytest.mark.parametrize("family", ["bamba", "falcon_h1", "jamba", "mamba"])
async def test_other_recurrent_models_step_one_sequence_at_a_time(family):
    model = tiny(family)
    generations = [request(tokens(5 + 4 * index, index), 3 + index) for index in range(3)]
    with passes(model) as shapes:
        replies = await run(model, generations)
    assert {rows for rows, _ in shapes} == {1}
    assert_exact(model, generations, replies)


def test_an_older_transformers_steps_hybrid_models_one_sequence_at_a_time(monkeypatch):
    model = tiny("lfm2")
    monkeypatch.setattr(caches.transformers, "__version__", "5.5.0.dev0")
    assert type(new_batch(model)) is caches.SeparateCaches


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5", marks=real)])
@torch.inference_mode()
def test_the_measured_cost_is_what_a_padded_batch_holds(family):
    model = tiny(family)
    batch = new_batch(model)
    batch.limit_prefixes(0)
    batch.add([Prompt(np.array(tokens(length), np.int32), ()) for length in (3, 30)])
    batch.step([5, 6])
    sampling_bytes = 2 * VOCABULARY * memory._BYTES_PER_LOGIT
    assert measure_cost(model).of_batch([4, 31]) - sampling_bytes == pytest.approx(batch.nbytes, abs=64)


async def run_within(model, generations, rows, width, monkeypatch):
    """Run on a device where a batch of this shape just fits. Return the replies and each pass's shape."""
    with torch.inference_mode():
        total = measure_cost(model).of_batch([width] * rows) / memory.BATCH_SHARE + 1
    shapes = []
    async with aclosing(EmbeddedEngine(model, None)) as engine:
        monkeypatch.setattr(engine_module, "free_bytes", lambda _: total - engine._batch.nbytes)
        with passes(model, lambda *shape: shapes.append(shape)):
            return await together(engine, generations), shapes


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "most_rows"),
    [([2] * 6, 2, 6), ([2] * 4, 30, 3), ([60, 2, 2, 2], 2, 2), ([200, 200], 2, 1)],
    ids=["short", "growing", "padded", "too long"],
)
async def test_sequences_wait_until_they_fit(lengths, max_tokens, most_rows, monkeypatch):
    model = tiny()
    generations = [request(tokens(length, seed), max_tokens) for seed, length in enumerate(lengths)]
    replies, shapes = await run_within(model, generations, 2, 75, monkeypatch)
    assert max(rows for rows, width in shapes if width >= lengths[0]) == most_rows
    assert_exact(model, generations, replies)


@real
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
async def test_a_batch_that_outgrows_its_room_sends_sequences_back_to_wait(family, monkeypatch):
    monkeypatch.setattr(engine_module, "_RESERVED_TOKENS", 8)
    monkeypatch.setattr(engine_module, "_STEPS_BETWEEN_CHECKS", 4)
    model = tiny(family)
    generations = [request(tokens(3, seed), 80) for seed in range(4)]
    replies, shapes = await run_within(model, generations, 5, 30, monkeypatch)
    with torch.inference_mode():
        cost = measure_cost(model)
    assert max(rows for rows, _ in shapes) == 4
    assert max(cost.of_batch([width] * rows) for rows, width in shapes) <= cost.of_batch([30] * 5)
    assert_exact(model, generations, replies)


@pytest.mark.parametrize("family", ["llama", pytest.param("granitemoehybrid", marks=real)])
async def test_running_out_of_memory_fails_only_a_sequence_that_cannot_run_alone(family):
    model, shapes = tiny(family), []
    generations = [request(tokens(6, seed), 6, seed=seed) for seed in range(4)]
    expected = await run(model, generations)

    def allocate(*_):
        rows, width = shapes[-1]
        if rows * width > 32:
            # No machine has this much. The layers before this one have already changed their caches.
            torch.empty(1 << 60, dtype=torch.uint8)

    async with aclosing(EmbeddedEngine(model, None)) as engine:
        with passes(model, lambda *shape: shapes.append(shape)):
            with model.model.layers[1].register_forward_pre_hook(allocate):
                *replies, too_long = await together(engine, [*generations, request(tokens(40))])
                replies += await together(engine, generations)
                replies += await together(engine, generations)
            shapes.clear()
            await together(engine, generations)
    assert isinstance(too_long, EngineError) and "too little memory for a sequence of 40" in str(too_long)
    assert [chunk.ids for chunk in replies] == [chunk.ids for chunk in expected] * 3
    assert_exact(model, generations * 3, replies)
    assert shapes[-1][0] == 4


def test_only_a_failed_allocation_counts_as_running_out_of_memory():
    assert memory.is_out_of_memory(torch.OutOfMemoryError())
    assert memory.is_out_of_memory(RuntimeError("CUDA error: out of memory"))
    assert not memory.is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))


def test_memory_that_torch_keeps_on_a_gpu_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 650)
    assert memory.free_bytes(torch.device("cuda")) == 150


@pytest.mark.parametrize("names", memory._CGROUP_NAMES)
@pytest.mark.parametrize(("limit", "free"), [("1000", 350), ("max", 5000), (str(2**63), 5000)])
def test_a_containers_limit_bounds_free_ram(names, limit, free, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    (tmp_path / "memory").mkdir()
    for name, text in zip(names[:3], (limit, "700", f"anon 650\n{names[3]} 50"), strict=True):
        (tmp_path / name).write_text(text + "\n")
    assert memory.free_bytes(torch.device("cpu")) == free


def with_masks(generation, **changes):
    return structs.replace(generation, wants_masks=True, **changes)


async def test_masks_hold_the_survivors_and_the_logprob_among_them():
    model, prompt = tiny(), tokens(5)
    survivors = [
        ({"top_k": 3}, lambda top: 3),
        ({"top_p": 0.6}, lambda top: int((top.cumsum(0) < 0.6).sum()) + 1),
        ({"min_p": 0.3}, lambda top: int((top >= 0.3 * top[0]).sum())),
    ]
    masked = [
        with_masks(request(prompt, **settings), stream=True, stream_interval=2) for settings, _ in survivors
    ]
    unmasked = [with_masks(request(prompt)), with_masks(request(prompt, top_k=3, temperature=0))]
    generations = [*unmasked, request(prompt, top_k=3), *masked]
    replies = await run(model, generations)
    assert_exact(model, generations, replies)
    assert [chunk.masks for chunk in replies[:3]] == [[], [], []]
    for (_, count), chunk in zip(survivors, replies[3:], strict=True):
        rows = plain_logprobs(model, prompt, chunk.ids)
        for token, mask, logprobs in zip(chunk.ids, chunk.masks, rows, strict=True):
            top, order = logprobs.exp().sort(descending=True)
            assert mask.ids == sorted(order[: count(top)].tolist()) and token in mask.ids
            assert mask.logprob == pytest.approx(
                float(logprobs[token] - logprobs[mask.ids].logsumexp(0)), abs=1e-4
            )


@pytest.mark.parametrize(("stream", "expected"), [(True, [[4096], [], []]), (False, [[]])])
async def test_masks_end_at_a_position_with_too_many_survivors(stream, expected):
    model, counts = tiny(vocab_size=5000), iter([4096, 4097, 2])

    def flatten(_, __, logits):
        return torch.where(torch.arange(5000) < next(counts), 0.0, -50.0).expand_as(logits).clone()

    model.lm_head.register_forward_hook(flatten)
    async with aclosing(EmbeddedEngine(model, None)) as engine:
        chunks = [
            chunk async for chunk in engine.generate(with_masks(request([1], 3, min_p=0.5), stream=stream))
        ]
    assert [[len(mask.ids) for mask in chunk.masks] for chunk in chunks] == expected


def test_a_row_of_nan_has_no_mask():
    state = token_sampler.SamplingState(with_masks(request([1], top_k=2)), None)
    assert token_sampler.sample(torch.full((1, 4), torch.nan), [state])[0].mask is None
