"""Lists the keywords of `evaluate` and `train`, for editors and type checkers. They mirror the flags."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from rolltap.sampling import History
from rolltap.tasks.sources import TaskSources
from rolltap.train_config import BackendName

PathName = str | os.PathLike[str]
# Code is a function, or its name as on the command line.
Code = str | Callable[..., Any]


class _SharedKeywords(TypedDict, total=False):
    model: PathName
    engine: str | Sequence[str]
    engine_type: Literal["sglang", "vllm"]
    engine_key: str
    engine_admin_key: str
    history: History
    chat_template: PathName
    chat_template_kwargs: str | Mapping[str, Any]
    tool_format: str
    fetch_images: bool
    max_context: int
    store: PathName
    journal: PathName
    host: str
    port: int
    admin_key: str
    turn_budget: int
    run_id: str
    agent: Code
    agent_command: str
    tools: Code | PathName | Sequence[Code | PathName]
    agent_env: str | Sequence[str]
    policy_name: str | Sequence[str]
    evaluator: Code | Sequence[Code | tuple[Code, float]]
    sandbox: str
    keep_processes: bool
    failure_reward: float
    max_excluded: float
    s3_bucket: str
    advertise_url: str
    timeout: float
    rubric: PathName
    judge_url: str
    judge_model: str
    judge_key_env: str
    user_model: PathName
    user_url: str
    user_key_env: str
    concurrency: int
    start_rate: float
    poll_rate: float
    stop_rate: float
    temperature: float
    max_tokens: int
    limit: int
    seed: int


class EvalKeywords(_SharedKeywords, total=False):
    engine_model: str
    gateway: str
    base_url: str
    api_key_env: str
    top_p: float
    attempts: int
    split: str
    pass_threshold: float


class TrainKeywords(_SharedKeywords, total=False):
    gpus: int
    kl: float
    micro_batch_tokens: int
    gradient_checkpointing: bool
    backend: BackendName
    refill: int
    curriculum: bool
    max_staleness: int
    teacher: PathName
    teacher_key: str
    teacher_weight: float
    skip_label: str | Sequence[str]
    train_label: str | Sequence[str]
    max_length: int
    output: PathName
    steps: int
    groups: int
    group_size: int
    learning_rate: float
    lora_rank: int
    estimator: Code
    discount: float
    by_label: bool
    keep_uniform: bool
    loss: Code
    clip: float
    clip_high: float
    minibatches: int
    val_tasks: TaskSources
    val_size: int
    val_every: int
    val_temperature: float
    save_every: int
    tensorboard: bool
    wandb_project: str
    mlflow: str
    from_: PathName
    from_run: str | Sequence[str]
    from_split: str | Sequence[str]
    follow: bool
    canary_share: float
    keep_inexact: bool
    min_reward: float
    tinker_url: str
    dry_run: bool
    gpu_memory: float
