"""Lets all of verl run on CPUs. verl imports it in every process, through VERL_USE_EXTERNAL_MODULES.

The devices and the inference server are stand-ins. Each optimiser step is written to the folder STEPS.
"""

import os
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import ray
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Device(SimpleNamespace):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, lambda *_, **__: 0)


class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    device_module = Device(
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
        get_rng_state=torch.get_rng_state,
    )

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass

    def empty_cache(self):
        pass


def init_process_group(backend, original=torch.distributed.init_process_group, **options):
    """verl would name the CPU twice."""
    original("gloo", **options)


set_platform(PlatformCPU())
torch.distributed.init_process_group = init_process_group
torch.Tensor.pin_memory = lambda self: self

from verl.workers.rollout import base, replica  # noqa: E402


class Server:
    """It keeps the first weights, so that a later step is off-policy and PPO's clip has work to do."""

    def __init__(self, path):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(path)

    @torch.inference_mode()
    def generate(self, prompt_ids, sampling_params, **_):
        seed = zlib.crc32(repr(prompt_ids).encode())
        random, ids, logprobs = torch.Generator().manual_seed(seed), [], []
        for _ in range(1 + seed % sampling_params["max_new_tokens"]):
            logits = self.model(torch.tensor([prompt_ids + ids])).logits[0, -1]
            for token, bias in sampling_params.get("logit_bias", {}).items():
                logits[int(token)] += bias
            scores = (logits / sampling_params["temperature"]).log_softmax(-1)
            ids.append(int(torch.multinomial(scores.exp(), 1, generator=random)))
            logprobs.append(float(scores[ids[-1]]))
        return replica.TokenOutput(
            token_ids=ids, log_probs=logprobs, stop_reason="length", extra_fields={"global_steps": 0}
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        actor = ray.remote(Server).options(name="server", get_if_exists=True, num_cpus=0)
        self._server_handle = actor.remote(self.model_config.path)
        self._server_address = f"127.0.0.1:{self.replica_rank + 1}"


class Adapter(base.BaseRollout):
    resume = update_weights = release = AsyncMock()


replica.RolloutReplicaRegistry.register("sglang", lambda: Replica)
base._ROLLOUT_REGISTRY["sglang", "async"] = f"{__name__}.Adapter"


@register_optimizer_step_pre_hook
def record_step(optimizer, args, kwargs):
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    record = [(one.detach().full_tensor(), one.grad.full_tensor()) for one in parameters]
    if torch.distributed.get_rank() == 0:
        folder = Path(os.environ["STEPS"])
        torch.save(record, folder / f"{len(list(folder.iterdir())) + 1}.pt")
    # The first step is undone, so that the second starts from the same weights.
    if not hasattr(optimizer, "has_stepped"):
        optimizer.has_stepped = True
        optimizer.zero_grad()
