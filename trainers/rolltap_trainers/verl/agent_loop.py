"""verl's agent loop. Each of its worker processes gets one gateway, in front of verl's own servers."""

import asyncio
from functools import partial
from typing import Any

import ray
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from rolltap import pictures
from rolltap.chat import Json
from rolltap.engines.base import EngineInfo, Generation
from rolltap.engines.parameters import sglang_parameters, vllm_parameters
from rolltap.errors import SetupError, UnsupportedParameter
from rolltap.sampling import LogprobMode
from rolltap_trainers.borrowed import BorrowedEngine, Sampled, version_range
from rolltap_trainers.bridge import RolloutConfig
from rolltap_trainers.rows import Row
from rolltap_trainers.shim import Played, Shim, expert_array, task_of

_shims: dict[RolloutConfig, tuple[Shim, BorrowedEngine]] = {}
# The rollouts of each prompt that are under way. verl starts them together, in one process.
_groups: dict[str, list[asyncio.Future[Played]]] = {}


class RolltapAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Name it as `_target_` in verl's agent loop file, with Rolltap's keys under `rolltap`."""

    def __init__(self, *args: Any, rolltap: Json | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.config.trainer.use_v1:
            raise SetupError("Set trainer.use_v1=true: only that trainer takes several rows for a rollout.")
        keys = OmegaConf.to_container(OmegaConf.create(rolltap or {}), resolve=True)
        self._keys = RolloutConfig.parse(keys, "`rolltap` in verl's agent loop file")

    async def run(self, sampling_params: Json, **row: Any) -> list[AgentLoopOutput]:
        extra, step, uid = row.get("extra_info") or {}, int(row["global_steps"]), row["uid"]
        answer = (row.get("reward_model") or {}).get("ground_truth")
        task = task_of(row.get("payload"), row.get("raw_prompt"), answer, extra.get("task_id"))
        # verl does not say whether it is validating.
        on_policy = sampling_params["temperature"] == self.rollout_config.temperature
        training = extra["split"] == "train" if extra.get("split") else on_policy
        sampling = {"max_tokens": self.rollout_config.response_length} | sampling_params
        shim, engine = self._shim_and_engine()
        engine.loop = asyncio.get_running_loop()
        playing = shim.play(task, uid, row["session_id"], training=training, step=step, sampling=sampling)
        group = _groups.setdefault(uid, [])
        group.append(own := asyncio.ensure_future(playing))
        try:
            played = await own
            ended = await asyncio.gather(*map(asyncio.shield, group), return_exceptions=True)
        finally:
            _groups.pop(uid, None)

        # verl would give a group's only survivor a baseline of 0.
        voters = sum(isinstance(other, Played) and other.rollout.counts for other in ended)
        if not played.rollout.counts or (training and voters == 1 < len(group)):
            return []
        if len(played.rows) > 1 and self.config.algorithm.adv_estimator != "grpo":
            raise SetupError("Set algorithm.adv_estimator=grpo: the others count each row as a rollout.")
        return [self._output(played, one, step) for one in played.rows_or_filler()]

    def _output(self, played: Played, row: Row, step: int) -> AgentLoopOutput:
        start, rollout, experts = row.prompt_length, played.rollout, None
        versions = [version for one in played.rows for version in one.trained_versions()]
        oldest, newest = version_range(versions) or (step, step)
        if self.rollout_config.enable_rollout_routing_replay:
            experts = expert_array(row, *self._shim_and_engine()[1].expert_shape)
        if row.images and not self._takes_images():
            raise SetupError(
                "These rows have images, which Rolltap gives verl only for Qwen-VL and GLM-V models. "
                "If this is one, verl's log says why it could not load the processor."
            )
        images = [pictures.decode(image.data) for image in row.shown_images()]
        return AgentLoopOutput(
            prompt_ids=row.token_ids[:start].tolist(),
            response_ids=row.token_ids[start:].tolist(),
            response_mask=row.loss_mask[start:].tolist(),
            response_logprobs=row.logprobs[start:].tolist(),
            routed_experts=experts,
            multi_modal_data={"images": images} if images else None,
            # The tokens were made with the processor's own settings.
            mm_processor_kwargs={},
            reward_score=played.one_reward("verl"),
            num_turns=2 * len(row.turns),
            metrics={"generate_sequences": rollout.seconds},
            extra_fields={
                "min_global_steps": oldest,
                "max_global_steps": newest,
                "reward_extra_info": {"failed": float(rollout.status == "failed"), "rows_cut": played.cut},
                "rolltap_session_id": rollout.session_id,
            },
        )

    def _takes_images(self) -> bool:
        """With no processor verl would train without the pixels. Other families it expands twice."""
        return hasattr(self.processor, "get_rope_index")

    def _shim_and_engine(self) -> tuple[Shim, BorrowedEngine]:
        if self._keys not in _shims:
            rollout, model = self.rollout_config, self.config.actor_rollout_ref.model
            if rollout.name not in ("sglang", "vllm"):
                raise SetupError(f"Set rollout.name to sglang or vllm. Rolltap does not know {rollout.name}.")
            mode: LogprobMode = "processed" if rollout.logprobs_mode == "processed_logprobs" else "raw"
            # verl's SGLang server keeps one position back.
            window = (rollout.max_model_len or rollout.prompt_length + rollout.response_length) - 1
            info = EngineInfo(
                window, "temperature" if rollout.name == "sglang" else mode, images=self._takes_images()
            )
            engine = BorrowedEngine(
                "verl's server", info, partial(_sample, self.server_manager, rollout.name)
            )
            shim = Shim(
                self._keys,
                model.tokenizer_path or model.path,
                engine,
                ray.util.get_node_ip_address,
                routed_experts=rollout.enable_rollout_routing_replay,
            )
            _shims[self._keys] = shim, engine
        return _shims[self._keys]


async def _sample(server_manager: Any, kind: str, generation: Generation) -> Sampled:
    params = sglang_parameters(generation) if kind == "sglang" else vllm_parameters(generation)
    if "structured_outputs" in params:
        raise UnsupportedParameter("response_format", "verl's vLLM server takes no schema")
    images = [await asyncio.to_thread(pictures.decode, image.data) for image in generation.images]
    # A constant request ID keeps a session on one server.
    output = await server_manager.generate(
        generation.session_id,
        prompt_ids=generation.unexpanded(),
        image_data=images or None,
        sampling_params=params | {"logprobs": True},
    )
    versions = (output.extra_fields.get("min_global_steps"), output.extra_fields.get("max_global_steps"))
    return Sampled(output.token_ids, output.log_probs, output.stop_reason, versions, output.routed_experts)
