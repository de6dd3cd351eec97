"""Finds, before verl takes the GPUs, the mistakes that would fail in a Ray worker or train wrongly."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from rolltap.errors import SetupError
from rolltap_trainers.estimators import resolve


def sglang_before(release: str) -> bool:
    """Say whether SGLang is installed, and older than this release."""
    try:
        return Version(version("sglang")) < Version(release)
    except PackageNotFoundError:
        return False


def check_config(config: Any, *, critic: bool) -> None:
    """Refuse the settings of verl that Rolltap's trainer or its objective cannot work with."""
    actor = config.actor_rollout_ref.actor
    if critic or not config.trainer.use_v1:
        raise SetupError("This launcher takes trainer.use_v1=true and no critic. Use verl's own for those.")
    if "estimator" not in config.rolltap:
        return
    resolve(config.rolltap.estimator)
    conflicts = {
        "actor.loss_agg_mode": actor.loss_agg_mode != "token-sum",
        "actor.policy_loss.loss_mode": actor.policy_loss.loss_mode not in ("vanilla", "cispo", "gspo"),
        "actor.entropy_coeff": actor.entropy_coeff != 0,
        "algorithm.adv_estimator": config.algorithm.adv_estimator != "grpo",
        "algorithm.use_kl_in_reward": config.algorithm.use_kl_in_reward,
        "distillation.enabled": config.distillation.enabled,
    }
    for name, conflicting in conflicts.items():
        if conflicting:
            raise SetupError(
                f"This {name} does not go with Rolltap's loss weighting. For verl's own advantages and "
                "weighting, also pass ~rolltap.estimator, and choose actor_rollout_ref.actor.loss_agg_mode."
            )


def check_packages(config: Any) -> None:
    """Refuse to start if a package that this configuration needs is missing or incompatible."""
    model = config.actor_rollout_ref.model
    rollout = config.actor_rollout_ref.rollout
    install = f"pip install 'verl[{rollout.name},fsdp]=={version('verl')}'"
    attention = (model.override_config or {}).get("attn_implementation", "flash_attention_2")
    missing = []
    if rollout.name in ("sglang", "vllm") and find_spec(rollout.name) is None:
        missing.append(f"its inference engine, {rollout.name}")
    if (attention == "flash_attention_2" or model.use_remove_padding) and find_spec("flash_attn") is None:
        missing.append("flash-attn")
    if missing:
        raise SetupError(f"verl needs {' and '.join(missing)}. Run in verl's image, or: {install}")
    if find_spec("trl") is not None and not _trl_has_value_head():
        raise SetupError(
            f"verl cannot load a model beside trl {version('trl')}. Uninstall trl, or: {install}"
        )
    if rollout.enable_rollout_routing_replay and rollout.name == "sglang" and sglang_before("0.5.13"):
        raise SetupError(
            "verl cannot read the expert routing of its pinned SGLang. "
            "Pass actor_rollout_ref.rollout.name=vllm."
        )


def _trl_has_value_head() -> bool:
    """Say whether trl has the value-head model, which verl imports whenever trl is installed."""
    import trl

    return hasattr(trl, "AutoModelForCausalLMWithValueHead") or find_spec("trl.experimental.ppo") is not None


def is_training(config: Any, split: str | None, sampling: Mapping[str, Any]) -> bool:
    """Say whether a rollout is for training. verl does not, so the task's split or its sampling must."""
    if split:
        return split == "train"
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    as_training, as_validation = (
        all(sampling[name] == getattr(settings, name) for name in ("temperature", "top_p", "top_k"))
        for settings in (rollout, rollout.val_kwargs)
    )
    if as_training and as_validation and (trainer.val_before_train or trainer.test_freq > 0):
        raise SetupError(
            "Training and validation sample alike, so a task with no extra_info.split could be either. "
            "Set that to `train` in the training data, and to `validation` in the rest."
        )
    return as_training
