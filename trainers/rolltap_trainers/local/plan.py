"""Chooses the settings that make a run fit its GPUs before any weights load, or says what would fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from rolltap.config import DEFAULT_LORA_RANK
from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers.local.batching import STRETCH
from rolltap_trainers.local.budget import Budget
from rolltap_trainers.local.footprint import Footprint, Shape
from rolltap_trainers.local.layout import Planned
from rolltap_trainers.local.loading import lora_parameters, served_by
from rolltap_trainers.local.placement import GB, Cards, ServerFlags, server_count

# A run is refused unless there is room for a prompt of this length and one reply.
_PROMPT_TOKENS = 1024
# Recomputing activations is preferred to micro-batches that are smaller than this.
_SMALL_MICRO_BATCH = 2048
# A CPU is no faster with more tokens at once, and a process that takes too much of its memory is killed.
_CPU_MICRO_BATCH = 1024
# SGLang's share of the learner's GPU, when the size of the weights is not known.
_QUANTISED_FRACTION = 0.4
# A refusal suggests no more than these.
_MOST_GPUS = 8
_MOST_GB = 300
_SUGGESTED_RANKS = (DEFAULT_LORA_RANK, 8, 4)


@dataclass(frozen=True)
class Plan:
    """A plan says how a run uses its GPUs."""

    # The run's settings, with the micro-batch, the checkpointing and the layout that were chosen.
    config: TrainConfig[Local]
    summary: str
    # The flags for the SGLang servers that the run starts. The user's own come after them.
    sglang_flags: tuple[str, ...] = ()
    # Whether SGLang frees its cache while the model learns.
    releases_cache: bool = False


def make_plan(
    config: TrainConfig[Local], lora_rank: int, flags: list[str] | None, cards: Cards | None
) -> Plan:
    """Return a run's plan, or refuse a run that cannot fit. `flags` is None unless it starts SGLang."""
    sglang = None if flags is None else ServerFlags.read(flags)
    if cards is None:
        return Plan(
            config.update(micro_batch_tokens=min(config.backend.micro_batch_tokens, _CPU_MICRO_BATCH)),
            "There is no GPU, so the run would use the CPU. To plan for one, give --gpu-memory.",
        )
    shape = Shape.read(config.model)
    if lora_rank and not shape.is_quantised:
        shape = shape.with_lora(lora_parameters(config.model, served_by(config)))
    budget = _budget(config, shape, lora_rank, sglang, cards)
    heading = f"Memory plan for {config.model} on {_cards(cards.count, cards.memory)}"
    if sglang:
        server_count(cards.count, config.backend.gpus, sglang)
        if shape.heads % sglang.tp_size and not sglang.enable_dp_attention:
            raise SetupError(f"SGLang's --tp-size must divide the model's {shape.heads} attention heads.")
    if shape.is_quantised or (sglang and sglang.quantization and budget.is_shared):
        summary = f"{heading}: the size of quantised weights is not estimated. Gradient checkpointing is on."
        return Plan(
            config.update(gradient_checkpointing=True),
            f"{summary} The learner is sharded." if config.backend.gpus > 1 else summary,
            ("--mem-fraction-static", str(_QUANTISED_FRACTION)) if budget.is_shared else (),
        )
    longest = _least(config.driver.max_length, config.driver.server.max_context, shape.window)
    needed = _least(longest, config.driver.max_length or _PROMPT_TOKENS + config.max_tokens)
    if not budget.can_fit(needed):
        raise SetupError(_refusal(config, budget, needed))
    # The faster layout comes first, and so wins unless the other has room for longer rows.
    budget = max(
        (layout for layout in budget.layouts if layout.fits(needed, checkpointing=True)),
        key=lambda layout: _least(longest, max(layout.fair_tokens(checkpointing=True), needed)),
    )

    # Rows cannot be split, so activations are kept only if the longest possible row has room for them.
    small_micro_batch = min(config.backend.micro_batch_tokens, _SMALL_MICRO_BATCH)
    has_room = longest and budget.fair_tokens(checkpointing=False) >= max(longest, small_micro_batch)
    checkpointing = config.backend.gradient_checkpointing or not has_room
    room = max(budget.fair_tokens(checkpointing), needed)
    micro_batch, row = min(config.backend.micro_batch_tokens, room), _least(longest, room)
    tokens = max(micro_batch, _least(int(STRETCH * row), config.driver.max_length, room))
    peak = budget.learner_peak(tokens, checkpointing)
    chosen = replace(config, backend=Planned.of(config.backend)).update(
        micro_batch_tokens=micro_batch,
        gradient_checkpointing=checkpointing,
        replicates=budget.learner.replicates,
        room_tokens=tokens,
    )
    gpus = _cards(budget.learner.gpus)
    if budget.learner.gpus > 1:
        gpus = f"{'replicated on' if budget.learner.replicates else 'sharded over'} {gpus}"
    lines = [
        f"{heading} (estimated):",
        f"Learner: {gpus}, up to {_gb(peak)} of each.",
        f"Micro-batches: {micro_batch:,} tokens, {'with' if checkpointing else 'without'} checkpointing.",
        f"Rows: up to {row:,} tokens.",
    ]
    if row != longest:
        lines[-1] += f" A longer one may run out of memory, which --max-length {row} prevents."
    plan = Plan(chosen, "\n  ".join(lines))
    return _with_servers(plan, budget, sglang, budget.cache(tokens, checkpointing)) if sglang else plan


def _with_servers(plan: Plan, budget: Budget, sglang: ServerFlags, cache: int) -> Plan:
    """Add to the learner's plan the SGLang servers, which have this many bytes a GPU for their caches."""
    cards = budget.cards
    servers = server_count(cards.count, budget.learner.gpus, sglang)
    where = "shared with the learner" if budget.is_shared else "apart from the learner"
    lines = [
        plan.summary,
        f"SGLang: {servers} x {_cards(sglang.gpus)}, {where}. Its weights take "
        f"{_gb(budget.server_weights)} a GPU, and its cache holds {cache // budget.cache_bytes:,} tokens.",
    ]
    # Left alone, SGLang samples in float16 from a model that was saved in float32.
    flags = ["--dtype", "bfloat16"] if cards.dtype == torch.bfloat16 and not sglang.quantization else []
    if budget.is_shared and not sglang.mem_fraction_static:
        flags += ["--mem-fraction-static", f"{budget.static_fraction(cache):.3f}"]
    if releases_cache := budget.is_shared and not budget.overlaps:
        flags.append("--enable-memory-saver")
        lines.append("SGLang frees its cache during each update.")
    if flags:
        lines.append(f"SGLang's flags: {' '.join(flags)}")
    if not budget.is_shared and (idle := cards.count - budget.learner.gpus - servers * sglang.gpus):
        lines.append(f"Unused: {_cards(idle)}.")
    return Plan(plan.config, "\n  ".join(lines), tuple(flags), releases_cache)


def _budget(
    config: TrainConfig[Local], shape: Shape, lora_rank: int, sglang: ServerFlags | None, cards: Cards
) -> Budget:
    is_embedded = config.samples and not config.driver.server.engine
    value_bytes = cards.dtype.itemsize
    learner = Footprint(
        shape, lora_rank, config.backend.gpus, value_bytes, config.backend.kl > 0, is_embedded
    )
    teacher = config.sampling.teacher
    teacher_shape = Shape.read(teacher) if teacher and "://" not in teacher else None
    teacher_bytes = 2 * teacher_shape.parameters if teacher_shape and not teacher_shape.is_quantised else 0
    return Budget(learner, cards, sglang, config.sampling.max_staleness > 0, teacher_bytes)


def _refusal(config: TrainConfig[Local], budget: Budget, tokens: int) -> str:
    cards = budget.cards
    peak = min(layout.learner_peak(tokens, checkpointing=True) for layout in budget.layouts)
    needs = f"The learner needs about {_gb(peak)} a GPU"
    if budget.sglang:
        server = budget.server_weights + budget.server_overhead + tokens * budget.cache_bytes
        needs += f", and SGLang {_gb(server)}{' more' if budget.is_shared else ' of each of its own'}"
        if fraction := budget.sglang.mem_fraction_static:
            needs += f", but --mem-fraction-static gives it {_gb(int(fraction * cards.memory))}"
    # This process's own CUDA context is too small to mention.
    if (held := cards.memory - budget.free) > GB:
        needs += f". {'The teacher and other' if budget.teacher_bytes else 'Other'} programs hold {_gb(held)}"
    remedies = "".join(f"\n  {remedy}" for remedy in _remedies(config.model, budget, tokens))
    advice = (
        f"Any one of these would fit:{remedies}" if remedies else "Use --backend verl, on several machines."
    )
    return (
        f"Training {config.model} on rows of {tokens:,} tokens does not fit on "
        f"{_cards(cards.count, cards.memory)}. {needs}. {advice}"
    )


def _remedies(model: str, budget: Budget, tokens: int) -> Iterator[str]:
    """Yield the changes that would each make room for rows of this length."""
    cards, learner, sglang = budget.cards, budget.learner, budget.sglang
    if shorter := max(layout.most_tokens(checkpointing=True) for layout in budget.layouts):
        yield f"--max-length {shorter}"
    ranks = {rank: replace(budget, learner=replace(learner, lora_rank=rank)) for rank in _SUGGESTED_RANKS}
    if rank := next((rank for rank, changed in ranks.items() if changed.can_fit(tokens)), None):
        yield f"--lora-rank {rank}"
    changes = {
        "--max-staleness 0": replace(budget, overlaps=False),
        "A --teacher on another machine": replace(budget, teacher_bytes=0),
        "Stopping the other programs on the first GPU": replace(budget, cards=replace(cards, taken=0)),
    }
    if sglang:
        changes["Leaving out --mem-fraction-static"] = replace(
            budget, sglang=replace(sglang, mem_fraction_static=None)
        )
        shape = learner.shape
        if learner.lora_rank:
            # Without a server, an adapter may have more modules.
            shape = Shape.read(model).with_lora(lora_parameters(model, None))
        changes["Leaving out --engine, to sample more slowly from the learner's model"] = replace(
            budget, sglang=None, learner=replace(learner, shape=shape, has_embedded_engine=True)
        )
    yield from (remedy for remedy, changed in changes.items() if changed.can_fit(tokens))
    if split := next((other for other in _splits(budget) if other.can_fit(tokens)), None):
        engine = f' --engine "sglang --tp-size {split.sglang.tp_size}"' if split.sglang else ""
        yield f"--gpus {split.learner.gpus}{engine}, on {_cards(split.cards.count, cards.memory)}"
    larger = [replace(budget, cards=replace(cards, memory=size * GB)) for size in range(_MOST_GB + 1)]
    size = bisect_left(larger, True, key=lambda other: other.can_fit(tokens))
    if size <= _MOST_GB:
        yield _cards(cards.count, size * GB)


def _splits(budget: Budget) -> Iterator[Budget]:
    """Yield the ways to divide these GPUs between the learner and SGLang, and then those for more GPUs."""
    for total in range(budget.cards.count, max(budget.cards.count, _MOST_GPUS) + 1):
        cards = replace(budget.cards, count=total)
        for gpus in range(1, total + 1):
            changed = replace(budget, cards=cards, learner=replace(budget.learner, gpus=gpus))
            if budget.sglang is None:
                yield changed
                continue
            for size in (1, 2, 4, 8):
                if size <= (total - gpus or total) and budget.learner.shape.heads % size == 0:
                    yield replace(changed, sglang=ServerFlags(tp_size=size))


def _least(*limits: int | None) -> int:
    """Return the lowest of the limits that are set, or 0 if none is."""
    return min(filter(None, limits), default=0)


def _cards(number: int, memory: int | None = None) -> str:
    return f"{number} GPU{'s' if number > 1 else ''}{f' of {memory / GB:.0f} GB' if memory else ''}"


def _gb(size: int) -> str:
    return f"{size / GB:.1f} GB"
