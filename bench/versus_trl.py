"""Compares a whole step of `rolltap train` with one of TRL's GRPOTrainer, in time and peak memory.

Run as a program, it measures CPU time. `make test-gpu` calls `compare` on a GPU, for wall time in bfloat16.
"""

import contextlib
import io
import multiprocessing
import random
import resource
import tempfile
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
import typer
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
LORA_RANK = 16
LEARNING_RATE = 1e-4
# About this many tokens are in each workload's prompts, and then in its replies.
WORKLOADS = ((700, 24), (40, 128))
# The chat template adds about this many tokens, and each of the words is one.
_TEMPLATE_TOKENS = 30
WORDS = "red green blue cat dog bird one two three sun moon star".split()

_ON_GPU = torch.cuda.is_available()
_clock = time.perf_counter if _ON_GPU else time.process_time
# The time at which each reply was scored.
_scored_at: list[float] = []


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[str]
    reply_tokens: int
    groups: int
    steps: int


class Cost(NamedTuple):
    step_seconds: float
    peak_bytes: int


def reward(reply: str) -> float:
    _scored_at.append(_clock())
    return zlib.crc32(reply.encode()) / 2**32


def evaluate(task: dict[str, Any], result: dict[str, str]) -> float:
    return reward(result["answer"])


def with_rolltap(job: Job, folder: str) -> None:
    # Each trainer is imported only in its own process, so that the other's memory does not count it.
    import rolltap

    rolltap.train(
        [{"prompt": prompt} for prompt in job.prompts],
        model=job.model,
        store=folder,
        evaluator=evaluate,
        groups=job.groups,
        group_size=GROUP_SIZE,
        max_tokens=job.reply_tokens,
        steps=job.steps,
        lora_rank=LORA_RANK,
        learning_rate=LEARNING_RATE,
        keep_uniform=True,
        val_size=0,
        save_every=job.steps,
    )


def with_trl(job: Job, folder: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def rewards(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
        return [reward(messages[0]["content"]) for messages in completions]

    settings = GRPOConfig(
        output_dir=folder,
        use_cpu=not _ON_GPU,
        bf16=_ON_GPU,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if _ON_GPU else "float32"},
        # TRL samples the whole step at once, and learns from one group at a time.
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=job.groups,
        num_generations=GROUP_SIZE,
        max_completion_length=job.reply_tokens,
        max_steps=job.steps,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    chats = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in job.prompts])
    lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    GRPOTrainer(job.model, rewards, args=settings, train_dataset=chats, peft_config=lora).train()


def measure(trainer: str, job: Job) -> Cost:
    """Return the median time from one step's last reward to the next step's, which leaves start-up out."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        {"rolltap": with_rolltap, "trl": with_trl}[trainer](job, folder)
    rollouts = job.groups * GROUP_SIZE
    assert len(_scored_at) == job.steps * rollouts
    seconds = median(end - start for start, end in pairwise(_scored_at[rollouts - 1 :: rollouts]))
    if _ON_GPU:
        return Cost(seconds, torch.cuda.max_memory_allocated())
    return Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def random_prompts(count: int, tokens: int, draw: random.Random) -> list[str]:
    return [" ".join(draw.choices(WORDS, k=tokens - _TEMPLATE_TOKENS)) for _ in range(count)]


def compare(model: str, workloads: Sequence[tuple[int, int]], groups: int, steps: int) -> list[Cost]:
    """Print a line for each workload, and return our cost and then TRL's for each."""
    draw = random.Random(0)
    costs = []
    print("prompt  reply   Rolltap       TRL  TRL's time over ours   Rolltap       TRL")
    # A new process has a peak of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for prompt_tokens, reply_tokens in workloads:
            prompts = random_prompts(groups * steps, prompt_tokens, draw)
            job = Job(model, prompts, reply_tokens, groups, steps)
            ours, theirs = (pool.submit(measure, trainer, job).result() for trainer in ("rolltap", "trl"))
            print(
                f"{prompt_tokens:>6} {reply_tokens:>6} {ours.step_seconds:>7.2f} s"
                f" {theirs.step_seconds:>7.2f} s {theirs.step_seconds / ours.step_seconds:>21.2f}"
                f" {ours.peak_bytes / 1e9:>6.2f} GB {theirs.peak_bytes / 1e9:>6.2f} GB"
            )
            costs += [ours, theirs]
    return costs


def save_random_model(folder: str, hidden: int, layers: int) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 128,
        head_dim=64,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(
    hidden: int = typer.Option(512, min=128, help="A multiple of 128."),
    layers: int = 4,
    groups: int = 4,
    steps: int = typer.Option(4, min=2),
) -> None:
    if _ON_GPU:
        raise typer.BadParameter("This measures CPU time. Hide the GPUs with CUDA_VISIBLE_DEVICES=''.")
    with tempfile.TemporaryDirectory() as model:
        save_random_model(model, hidden, layers)
        compare(model, WORKLOADS, groups, steps)


if __name__ == "__main__":
    typer.run(main)
