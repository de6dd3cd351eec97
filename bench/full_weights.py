"""Measure each rank's peak RAM as it loads, saves, exports and resumes full weights, on two CPU ranks.

Run `python -m bench.full_weights`. It needs Linux, 8 GB of RAM and 5 GB of disk. On a CPU the figures
include the rank's shards, which a GPU would hold.
"""

import asyncio
import ctypes
import gc
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from rolltap.train_config import Local, TrainConfig
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.local.ranks import Ranks
from rolltap_trainers.rows import Row

_M_MMAP_THRESHOLD = -3
_MAPPED_BYTES = 1 << 17

_held: list[Policy] = []


def _save_model(folder: Path, width: int) -> TrainConfig[Local]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 16}
    config = Qwen3Config.from_dict(
        sizes
        | {"vocab_size": 8192, "num_hidden_layers": 18, "num_attention_heads": 16, "num_key_value_heads": 8}
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"a": 0}, "a"))).save_pretrained(folder)
    # With a server named, rank 0 keeps no copy to sample from. Nothing connects to it.
    return TrainConfig(backend=Local(gpus=2)).update(
        model=str(folder), lora_rank=0, loss="tis", engine=("http://127.0.0.1:1",)
    )


def _load(config: TrainConfig[Local]) -> None:
    _held.append(Policy(config, dist.get_rank()))


def _on_held(method: Callable[..., object], *arguments: object) -> None:
    method(_held[0], *arguments)


def _drop(_: Policy) -> None:
    _held.clear()
    gc.collect()


def _peaks(_: Policy, work: Callable[..., None], *arguments: object) -> str:
    """Do the work, and return the most memory that was resident, with and without mapped files."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info()]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info())

    threading.Thread(target=watch, daemon=True).start()
    work(*arguments)
    done.set()
    private = max(sample.rss - sample.shared for sample in samples)
    return f"{private / 1e9:.2f} GB ({max(sample.rss for sample in samples) / 1e9:.2f} with mapped files)"


async def _measure(folder: Path) -> None:
    config = _save_model(folder / "model", 1024)
    mask = np.arange(8, dtype=np.uint8).clip(0, 1)
    row = Row("s", np.arange(8, dtype=np.int32), mask, np.float32(-9) * mask, advantage=1, weight=1)
    # The ranks start on a tiny model, so that loading the large one can be watched.
    async with aclosing(Ranks(_save_model(folder / "tiny", 32))) as ranks:
        await ranks.start()
        print("Load:", *await ranks.call(_peaks, _load, config), sep="\t")
        await ranks.call(_peaks, _on_held, Policy.step, [[row]])
        print("Save:", *await ranks.call(_peaks, _on_held, Policy.save, folder / "saved"), sep="\t")
        print("Export:", *await ranks.call(_peaks, _on_held, Policy.export, folder / "saved"), sep="\t")
        await ranks.call(_drop)
        await ranks.call(_peaks, _load, config)
        print("Resume:", *await ranks.call(_peaks, _on_held, Policy.restore, folder / "saved"), sep="\t")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # glibc would otherwise keep freed tensors of up to 32 MB, and a real model's are larger than that.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(_MAPPED_BYTES)
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(_measure(Path(temporary)))
