"""Runs agents in verl's agent loop. Each worker process gets one gateway, in front of verl's servers."""

import asyncio
from functools import cached_property, partial
from typing import Any

import numpy as np
import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from rolltap.config import DriverConfig
from rolltap.engines.base import EngineInfo, Generation, SeedSupport
from rolltap.engines.parameters import VLLM_MIN_TEMPERATURE, sglang_parameters, vllm_parameters
from rolltap.errors import InvalidRequest, RolltapError, SetupError, TransientError, UnsupportedParameter
from rolltap.sampling import LogprobMode
from rolltap.utils.json import Json
from rolltap.vision import image_files
from rolltap_trainers.rows import Row
from rolltap_trainers.shim import CONSTRAINED, RolloutResult, Shim, expert_array, task_of
from rolltap_trainers.trainer_engine import EngineOutput, TrainerEngine, version_range
from rolltap_trainers.verl.checks import is_training, sglang_before

# An error that must stop the run reaches the trainer through this partition of verl's transfer queue.
ERROR_PARTITION = "rolltap_errors"

_shims: dict[DriverConfig, tuple[Shim, TrainerEngine]] = {}
# The running rollouts, by their prompt's ID. verl starts a prompt's rollouts together, in one process.
_groups: dict[str, list[asyncio.Future[RolloutResult]]] = {}


class EmptyGroup(RolltapError):
    """A group has nothing to train. verl replaces a group that raises, but stops at one with no rows."""


class RolltapAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Runs one rollout for verl, and returns an output for each of its rows.

    verl's agent loop file names this class as `_target_`, and holds the shims' keys under `rolltap`.
    """

    def __init__(self, *args: Any, rolltap: Json | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.config.trainer.use_v1:
            raise SetupError("Set trainer.use_v1=true: only that trainer takes several rows for a rollout.")
        self._keys = OmegaConf.to_container(OmegaConf.create(rolltap or {}), resolve=True)

    @cached_property
    def _driver_config(self) -> DriverConfig:
        return DriverConfig.from_shim_keys(self._keys, "`rolltap` in verl's agent loop file")

    @property
    def _uses_rolltap_objective(self) -> bool:
        return "estimator" in self.config.get("rolltap", {})

    async def run(self, sampling_params: Json, **prompt: Any) -> list[AgentLoopOutput]:
        try:
            return await self._rollout(sampling_params, prompt)
        except (SetupError, TransientError) as error:
            # verl would replace the group, and so meet the same fault or outage without end.
            if "rolltap" in self.config:
                await tq.async_kv_put("error", ERROR_PARTITION, tag={"message": str(error)})
            raise

    async def _rollout(self, sampling_params: Json, prompt: Json) -> list[AgentLoopOutput]:
        extra = prompt.get("extra_info") or {}
        step = int(prompt["global_steps"])
        uid = prompt["uid"]
        answer = (prompt.get("reward_model") or {}).get("ground_truth")
        task = task_of(prompt.get("payload"), prompt.get("raw_prompt"), answer, extra.get("task_id"))
        training = is_training(self.config, extra.get("split"), sampling_params)
        sampling = {"max_tokens": self.rollout_config.response_length} | sampling_params
        shim, engine = self._shim_and_engine()
        engine.loop = asyncio.get_running_loop()
        running = asyncio.ensure_future(
            shim.run_rollout(task, uid, prompt["session_id"], training=training, step=step, sampling=sampling)
        )
        group = _groups.setdefault(uid, [])
        group.append(running)
        try:
            result = await running
            group_results = await asyncio.gather(*map(asyncio.shield, group), return_exceptions=True)
        finally:
            _groups.pop(uid, None)

        scored = sum(
            isinstance(member, RolloutResult) and member.rollout.is_scored for member in group_results
        )
        # verl's own estimator would give a group's only survivor a baseline of 0.
        only_survivor = training and scored == 1 and len(group) > 1 and not self._uses_rolltap_objective
        if training and (only_survivor or not scored) and running is group[0]:
            raise EmptyGroup(f"Too few rollouts of {task.id} were scored to train on. The rest are excluded.")
        if only_survivor or not result.rollout.is_scored:
            return []
        if len(result.rows) > 1 and self.config.algorithm.adv_estimator != "grpo":
            raise SetupError("Set algorithm.adv_estimator=grpo: the others count each row as a rollout.")
        return [self._output(result, row, step) for row in result.rows_or_placeholder()]

    def _output(self, result: RolloutResult, row: Row, step: int) -> AgentLoopOutput:
        start = row.prompt_length
        rollout = result.rollout
        experts = None
        versions = [version for sibling in result.rows for version in sibling.trained_versions()]
        oldest, newest = version_range(versions) or (step, step)
        if self.rollout_config.enable_rollout_routing_replay:
            experts = expert_array(row, *self._shim_and_engine()[1].expert_shape)
        if row.images and not self._takes_images():
            raise SetupError(
                "These rows have images, which Rolltap gives verl only for Qwen-VL and GLM-V models. "
                "With SGLang, it needs 0.5.15 or later. "
                "If all that holds, verl's log says why it could not load the processor."
            )
        images = [image_files.decode(image.data) for image in row.shown_images()]
        logprobs = row.logprobs
        if self._uses_rolltap_objective:
            logprobs = np.where(row.constrained(), CONSTRAINED, logprobs)
        return AgentLoopOutput(
            prompt_ids=row.token_ids[:start].tolist(),
            response_ids=row.token_ids[start:].tolist(),
            response_mask=row.loss_mask[start:].tolist(),
            response_logprobs=logprobs[start:].tolist(),
            routed_experts=experts,
            multi_modal_data={"images": images} if images else None,
            # The gateway made the image tokens with the processor's default settings.
            mm_processor_kwargs={},
            reward_score=result.one_reward("verl"),
            num_turns=2 * len(row.turns),
            metrics={"generate_sequences": rollout.seconds},
            extra_fields={
                "min_global_steps": oldest,
                "max_global_steps": newest,
                "reward_extra_info": {"failed": float(rollout.status == "failed"), "rows_cut": result.cut},
                "rolltap_session_id": rollout.session_id,
            },
        )

    def _takes_images(self) -> bool:
        """Say whether verl can train this model on rows with images.

        With no processor, verl would train without the pixels. With a processor outside the Qwen-VL and GLM-V
        families, it would expand the image tokens a second time.
        """
        # Older SGLang decodes a prompt with images and encodes it again, so it would read other IDs.
        encodes_again = self.rollout_config.name == "sglang" and sglang_before("0.5.15")
        return hasattr(self.processor, "get_rope_index") and not encodes_again

    def _shim_and_engine(self) -> tuple[Shim, TrainerEngine]:
        if self._driver_config not in _shims:
            rollout = self.rollout_config
            model = self.config.actor_rollout_ref.model
            if rollout.name not in ("sglang", "vllm"):
                raise SetupError(f"Set rollout.name to sglang or vllm. Rolltap does not know {rollout.name}.")
            info = _engine_info(rollout, images=self._takes_images())
            engine = TrainerEngine("verl's server", info, partial(_sample, self.server_manager, rollout))
            shim = Shim(
                self._driver_config,
                model.tokenizer_path or model.path,
                engine,
                ray.util.get_node_ip_address,
                routed_experts=rollout.enable_rollout_routing_replay,
            )
            _shims[self._driver_config] = shim, engine
        return _shims[self._driver_config]


def _engine_info(rollout: Any, *, images: bool) -> EngineInfo:
    # verl's SGLang server reserves one position of the context.
    window = (rollout.max_model_len or rollout.prompt_length + rollout.response_length) - 1
    if rollout.name == "vllm":
        mode: LogprobMode = "processed" if rollout.logprobs_mode == "processed_logprobs" else "raw"
        return EngineInfo(
            window, mode, stop_strings=True, images=images, min_temperature=VLLM_MIN_TEMPERATURE
        )
    flags = (rollout.engine_kwargs or {}).get("sglang") or {}
    seeds: SeedSupport = "required" if flags.get("enable_deterministic_inference") else "unknown"
    # A stop string crashes an SGLang that has no tokenizer.
    stop_strings = not rollout.skip_tokenizer_init
    return EngineInfo(window, "temperature", stop_strings=stop_strings, images=images, seeds=seeds)


async def _sample(server_manager: Any, rollout: Any, generation: Generation) -> EngineOutput:
    schema = generation.sampling.json_schema
    if schema and rollout.name == "vllm":
        raise UnsupportedParameter("response_format", "verl's vLLM server takes no schema")
    if schema and rollout.skip_tokenizer_init:
        raise UnsupportedParameter(
            "response_format",
            "verl's SGLang needs actor_rollout_ref.rollout.skip_tokenizer_init=false for it",
        )
    params = sglang_parameters(generation) if rollout.name == "sglang" else vllm_parameters(generation)
    images = [await asyncio.to_thread(image_files.decode, image.data) for image in generation.images]
    try:
        # A constant request ID keeps a session on one server.
        output = await server_manager.generate(
            generation.session_id,
            prompt_ids=generation.unexpanded(),
            image_data=images or None,
            sampling_params=params | {"logprobs": True},
        )
    except ValueError as error:
        # SGLang refuses a request with a ValueError, and Ray preserves the exception's type.
        if not schema:
            raise
        reason = getattr(error, "cause", error)
        raise InvalidRequest(f"The engine refused the schema: {reason}", param="response_format") from None
    versions = (output.extra_fields.get("min_global_steps"), output.extra_fields.get("max_global_steps"))
    return EngineOutput(
        output.token_ids, output.log_probs, output.stop_reason, versions, output.routed_experts
    )
