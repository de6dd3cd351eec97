"""Defines each setting of the gateway, the driver and evaluations once. Training's are in train_config.

A field here is a flag, a ROLLTAP_* variable, a key of `rolltap.toml`, a keyword and a key of the shims.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from rolltap.errors import SetupError
from rolltap.sampling import History, LogprobMode, Sampling
from rolltap.utils.json import Json
from rolltap.utils.logs import LogFormat
from rolltap.utils.plugins import absolute_spec
from rolltap.utils.settings import Config, UsedBy, setting
from rolltap.utils.weights import split_weight, with_weight

DEFAULT_LORA_RANK = 16
DEFAULT_TIMEOUT = 1800.0
# Its square still fits the 32-bit floats in which advantages are trained.
MAX_REWARD = 1e18
NO_ESTIMATOR = "none"

_FAILURE_REWARD = "The reward of a rollout that fails. By default, the lower of 0 and its group's lowest."
_EVALUATOR = (
    "Score with a built-in grader, `rubric`, `ranking` or module:function. Repeat it to add up several, "
    "each with an optional weight: NAME=0.5."
)
_RUNS_FOLDER = "With a store on S3, the local folder that has its runs."

_GATEWAYS = ~UsedBy.DOCTOR
_ENGINES = ~UsedBy.SHIM
_TRAINERS = UsedBy.TRAIN | UsedBy.SHIM

_model = partial(setting, panel="Model")
_server = partial(setting, panel="Gateway and store", may_change=True)
_agent = partial(setting, panel="Agent and reward")
_judge = partial(setting, panel="The judge of --evaluator rubric and ranking")
_user = partial(setting, panel="The simulated user of tasks with a scenario")
_pace = partial(setting, panel="Pace", may_change=True)
_learning = partial(setting, panel="Learning")


def check_engine_key(key: str | None) -> None:
    """Refuse a key that an HTTP client would refuse with an error that quotes it."""
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise SetupError("The engine's key is empty, or holds a space or a line break. Copy it again.")


def seconds_in(age: str, flag: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)([smhd])", age)):
        raise SetupError(f"{flag} takes up to five digits and s, m, h or d, such as 7d, not {age!r}.")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}[match[2]]


def template_kwargs_text(value: object) -> str | None:
    """Return a template's variables, given as a mapping or as JSON, as text that ignores their order."""
    try:
        text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=dict)
        variables = msgspec.json.decode(text, type=Json | None)
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise SetupError(
            f"--chat-template-kwargs must be a JSON object, like '{{\"enable_thinking\": false}}'. {error}."
        ) from None
    return None if variables is None else msgspec.json.encode(dict(sorted(variables.items()))).decode()


@dataclass(frozen=True, kw_only=True)
class GatewayConfig(Config):
    model: str = _model(
        "", "A Hugging Face model name, or the folder of a model or a LoRA adapter.", ~UsedBy.SHIM
    )
    engine: tuple[str, ...] = _model(
        (),
        "An engine's URL; repeat it for more. Without it, the model runs here. `train` also takes `sglang`.",
        _ENGINES,
        may_change=True,
    )
    engine_type: Literal["sglang", "vllm"] = _model(
        "sglang", "What serves at the engine's URL.", _ENGINES, may_change=True
    )
    engine_key: str | None = _model(
        None, "The engine's API key, if it has one.", _ENGINES, may_change=True, secret=True
    )
    engine_admin_key: str | None = _model(
        None,
        "SGLang's --admin-api-key, which aborts and weight updates need.",
        _ENGINES,
        may_change=True,
        secret=True,
    )
    engine_model: str | None = _model(
        None, "The policy's name on the engine, if it is served as a LoRA adapter.", _ENGINES & ~UsedBy.TRAIN
    )
    history: History | None = _model(
        None,
        "append keeps sampled thinking in context, and is the default for training and named sessions. "
        "template shows what a plain server would, and is the default for scores and apps.",
    )
    chat_template: str | None = _model(
        None, "A Jinja file to use instead of the tokenizer's.", refers_to="path"
    )
    chat_template_kwargs: str | None = _model(
        None,
        "The template's variables, as JSON: '{\"enable_thinking\": false}'. A request's own outrank them.",
        _GATEWAYS,
    )
    tool_format: str | None = _model(
        None, "A call format's name, or module:object, instead of the probed one.", refers_to="code"
    )
    fetch_images: bool = _model(False, "Download the image URLs that agents send.", _GATEWAYS)
    max_context: int | None = _model(
        None, "The context window, if lower than the engine's or not reported.", positive=True
    )
    logprob_mode: LogprobMode | None = _model(
        None,
        "What the engine's logprobs mean. By default, the gateway measures that.",
        UsedBy.SERVE | UsedBy.DOCTOR,
    )
    routed_experts: bool = _model(
        False, "Record a mixture-of-experts model's routing, for replay.", UsedBy.SERVE | UsedBy.DOCTOR
    )

    store: str = _server(
        "rolltap-store",
        "The folder for the journal and shards, or s3://bucket/prefix.",
        _GATEWAYS,
        refers_to="path",
    )
    journal: str | None = _server(
        None, "With a store on S3, the local folder for the journal.", _GATEWAYS, refers_to="path"
    )
    fsync: bool = _server(False, "Sync each turn before answering, to survive power loss.", UsedBy.SERVE)
    retain: str | None = _server(
        None,
        "Delete the conversations that began longer ago than this, such as 30d. Runs' rollouts stay.",
        UsedBy.SERVE,
    )
    host: str = _server("127.0.0.1", "The address that the gateway listens on.", _GATEWAYS)
    port: int = _server(8100, "The gateway's port; 0 takes a free one.", _GATEWAYS, min=0, max=65535)
    admin_key: str | None = _server(
        None, "Guards the session routes; agents then need minted keys.", _GATEWAYS, secret=True
    )
    app_key: str | None = _server(
        None,
        "An app's one key, which opens only the chat routes. It needs --admin-key.",
        UsedBy.SERVE,
        secret=True,
    )
    open: bool = _server(False, "Listen beyond loopback without an admin key.", UsedBy.SERVE)
    ignore_keys: bool = _server(False, "API keys name no session: for an app with one key.", UsedBy.SERVE)
    sampling_overrides: str | None = _model(
        None,
        "Sample an app's calls with these values, whatever it asks for, as JSON: '{\"top_p\": 1}'.",
        UsedBy.SERVE,
    )
    stream_interval: int | None = _server(
        None,
        "Tokens in each event of a stream. By default, 1 for an app, and few large events for a rollout.",
        UsedBy.SERVE,
        positive=True,
    )
    idle_timeout: float = _server(
        3600, "Idle seconds after which a named session expires.", UsedBy.SERVE, positive=True
    )
    conversation_timeout: float = _server(
        60, "Idle seconds after which a conversation with no session key ends.", UsedBy.SERVE, positive=True
    )
    engine_timeout: float = _server(
        1800, "Seconds that a call may wait for tokens, pauses included.", UsedBy.SERVE, positive=True
    )
    disconnect_grace: float = _server(
        2, "Seconds for a retry to join a call whose client has gone.", UsedBy.SERVE, min=0
    )
    max_body: float = _server(128, "The largest request, in megabytes.", UsedBy.SERVE, positive=True)
    max_sessions: int = _server(200_000, "Open sessions that a worker may hold.", UsedBy.SERVE, positive=True)
    max_calls: int = _server(20_000, "Calls that one worker may run at once.", UsedBy.SERVE, positive=True)
    log_format: LogFormat = _server("text", "How the log is written.", UsedBy.SERVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "chat_template_kwargs", template_kwargs_text(self.chat_template_kwargs))
        if not isinstance(overrides := vars(self)["sampling_overrides"], str | None):
            object.__setattr__(self, "sampling_overrides", msgspec.json.encode(overrides).decode())
        check_engine_key(self.engine_key)
        check_engine_key(self.engine_admin_key)
        if self.ignore_keys and self.admin_key is not None:
            raise SetupError(
                "Beside --admin-key, give the app's key as --app-key, in place of --ignore-keys."
            )
        if self.app_key is not None and self.admin_key in (None, self.app_key):
            raise SetupError(
                "--app-key opens only the chat routes. Give another key as --admin-key for the rest."
            )
        if self.app_key is not None and not re.fullmatch(r"[!-~]+", self.app_key):
            raise SetupError("The app's key is empty, or holds a space or a line break. Copy it again.")
        if self.app_sampling and self.app_sampling.json_schema:
            raise SetupError("A JSON schema belongs in a call. Leave it out of --sampling-overrides.")
        if self.retained_seconds == 0:
            raise SetupError("--retain 0 would delete each conversation as it begins. Give a longer time.")
        if self.admin_key == "":
            raise SetupError("The admin key is empty. Give it a value, or leave it out.")

    @property
    def retained_seconds(self) -> float | None:
        return None if self.retain is None else seconds_in(self.retain, "--retain")

    @property
    def app_sampling(self) -> Sampling | None:
        try:
            return msgspec.json.decode(self.sampling_overrides or "null", type=Sampling | None)
        except msgspec.DecodeError as error:
            raise SetupError(
                f"--sampling-overrides must be a JSON object of parameters, like '{{\"top_p\": 1}}'. {error}."
            ) from None

    @property
    def template_defaults(self) -> Json | None:
        """Return the template's variables for a request that sets none, or None for the model's own."""
        variables: Json | None = msgspec.json.decode(self.chat_template_kwargs or "null")
        return variables


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(Config):
    rubric: str | None = _judge(None, "A TOML or JSON file of criteria.", refers_to="path")
    judge_url: str | None = _judge(None, "An OpenAI-compatible API.", may_change=True)
    judge_model: str | None = _judge(None, "The model's name there.")
    judge_key_env: str | None = _judge(None, "The variable that holds its key.", may_change=True)


@dataclass(frozen=True, kw_only=True)
class UserConfig(Config):
    user_model: str | None = _user(None, "The model that plays the user. Without --user-url, it runs here.")
    user_url: str | None = _user(None, "An OpenAI-compatible API that serves it.", may_change=True)
    user_key_env: str | None = _user(None, "The variable that holds that API's key.", may_change=True)


@dataclass(frozen=True, kw_only=True)
class DriverConfig(Config):
    # The gateway that the driver starts, unless it is given `gateway` or `base_url`.
    server: GatewayConfig = GatewayConfig(port=0)
    gateway: str | None = _model(
        None, "The URL of a running `rolltap serve`.", UsedBy.EVAL | UsedBy.SHIM, may_change=True
    )
    base_url: str | None = _model(
        None,
        "An OpenAI-compatible provider. Conversations are kept, without tokens.",
        UsedBy.EVAL,
        may_change=True,
    )
    api_key_env: str | None = _model(
        None, "The variable that holds the provider's key.", UsedBy.EVAL, may_change=True
    )
    model_id: str | None = _model(None, "What agents are told that the model is called.", UsedBy.SHIM)
    turn_budget: int | None = _model(
        None, "The most model calls in one rollout. The built-in agent has 30 by default.", min=1
    )
    run_id: str | None = setting(None, "Names the run. An existing one is resumed.", may_change=True)

    agent: str | None = _agent(
        None,
        "module:function, harbor:NAME, a URL or an AgentCore ARN. By default, the built-in agent.",
        refers_to="code",
    )
    agent_command: str | None = _agent(
        None, "A program to run for each rollout, in place of --agent.", refers_to="command"
    )
    tools: tuple[str, ...] = _agent(
        (),
        "Tools for the built-in agent: a .py file of functions, file.py:name, or a .json file of MCP "
        "servers. Repeat it for more.",
        refers_to="tools",
    )
    agent_env: tuple[str, ...] = _agent(
        (),
        "A variable of this shell that a program or a Harbor task may have. Repeat it for more.",
        may_change=True,
    )
    policy_names: tuple[str, ...] = _agent(
        (),
        "The name by which the agent calls the policy, if it calls other models too. Repeat it for more.",
        flag="policy-name",
    )
    evaluator: tuple[str, ...] = _agent(
        (), f"{_EVALUATOR} The agent's own reward is then not used.", refers_to="code"
    )
    grader: str | None = _agent(None, "The built-in grader for results with no reward.", UsedBy.SHIM)
    sandbox: str | None = _agent(
        None,
        "Where code runs: docker, podman, an ARN, a URL or `local` (not isolated). Harbor tasks also take "
        "Harbor's other providers. By default, code is graded in Docker or Podman.",
        may_change=True,
    )
    keep_processes: bool = _agent(
        False,
        "Leave the agent's processes running for the tests of every Harbor task, and not only where the "
        "task's own solution needs that.",
    )
    failure_reward: float | None = _agent(None, _FAILURE_REWARD, min=-MAX_REWARD, max=MAX_REWARD)
    max_excluded: float = _agent(
        0.05,
        "The share of rollouts that may be excluded before the run fails.",
        min=0,
        max=1,
        may_change=True,
    )
    s3_bucket: str | None = _agent(None, "For agents that leave their results in S3.", may_change=True)
    advertise_url: str | None = _agent(
        None, "The gateway's address as agents reach it. Its port is the default --port.", may_change=True
    )
    timeout: float | None = _agent(
        None,
        "Seconds that an agent has for a rollout: by default 1800, or a Harbor task's own.",
        positive=True,
    )

    judge: JudgeConfig = JudgeConfig()
    user: UserConfig = UserConfig()

    skip_labels: tuple[str, ...] = _learning(
        (), "A label whose rows are not trained. Repeat it for more.", _TRAINERS, flag="skip-label"
    )
    train_labels: tuple[str, ...] = _learning(
        (),
        "Train the calls labelled side, judge or user, which are left out by default. Repeat it for more.",
        _TRAINERS,
        flag="train-label",
    )
    max_length: int | None = _learning(None, "Train only a row's first so many tokens.", _TRAINERS, min=2)

    concurrency: int | None = _pace(
        None,
        "The most rollouts at once: by default 64, or 256 in training. Harbor tasks also wait for room "
        "on this machine, unless it is given.",
        min=1,
    )
    # These are within AgentCore's default quotas.
    start_rate: float = _pace(25.0, "Runtime sessions started a second.")
    poll_rate: float = _pace(500.0, "Polls a second.")
    stop_rate: float = _pace(100.0, "Runtime sessions stopped a second.")

    def __post_init__(self) -> None:
        super().__post_init__()
        # A lone name would otherwise be read letter by letter.
        for name in ("evaluator", "tools"):
            if isinstance(value := vars(self)[name], str):
                object.__setattr__(self, name, (value,))

    def absolute(self) -> Self:
        weighted = map(split_weight, self.evaluator)
        evaluators = tuple(with_weight(absolute_spec(name), weight) for name, weight in weighted)
        config = replace(Config.absolute(replace(self, evaluator=())), evaluator=evaluators)
        if (model := self.user.user_model) and not self.user.user_url and Path(model).is_dir():
            return config.update(user_model=str(Path(model).absolute()))
        return config

    @classmethod
    def from_shim_keys(cls, keys: Mapping[str, Any], source: str = "The shim's keys") -> Self:
        """Make a config from a shim's keys. Errors start with `source`, the place where they were written."""
        types = {key.name: key.type for key in cls().settings(UsedBy.SHIM)}
        values = {}
        for name, value in keys.items():
            if name not in types:
                raise SetupError(f"{source}: unknown field `{name}`. The keys are {', '.join(types)}.")
            if name in ("evaluator", "tools") and isinstance(value, str | None):
                value = [value] if value else []
            if name == "chat_template_kwargs":
                value = template_kwargs_text(value)
            try:
                values[name] = msgspec.convert(value, types[name], strict=False)
            except msgspec.ValidationError as error:
                raise SetupError(f"{source}: `{name}` cannot be {value!r}. {error}.") from None
        return cls().update(**values)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Config):
    driver: DriverConfig = DriverConfig()
    temperature: float | None = _model(
        None, "Sample at this temperature, whatever the agent asks for.", min=0
    )
    top_p: float | None = _model(None, "Sample with this top-p, whatever the agent asks for.", min=0, max=1)
    max_tokens: int | None = _model(None, "The most tokens in one reply. An agent may ask for fewer.", min=1)
    attempts: int = setting(1, "Rollouts of each task.", min=1)
    split: str | None = setting(None, "A benchmark's split, and the rows' `split`.")
    # A run that resumes compares the tasks themselves, and not how they were chosen.
    limit: int | None = setting(None, "Take only this many tasks of each set.", min=1, may_change=True)
    seed: int = setting(0, "For generated and shuffled tasks.", may_change=True)
    pass_threshold: float = setting(
        1.0, "The reward that counts as a pass in pass@k and pass^k.", may_change=True
    )
    as_json: bool = setting(False, "Print the report as JSON.", flag="json", may_change=True)


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(Config):
    evaluator: tuple[str, ...] = setting((), _EVALUATOR)
    run_id: tuple[str, ...] = setting((), "Only this run. Repeat it for more.")
    all_runs: bool = setting(False, "Every run, and the conversations that users have rated.", flag="all")
    unscored: bool = setting(False, "Only the rollouts that have no reward, or their groups.")
    tasks: tuple[str, ...] = setting(
        (), "A task file or a benchmark, for rollouts whose run is not in the store. Repeat it for more."
    )
    journal: str | None = setting(None, _RUNS_FOLDER)
    sandbox: str | None = setting(
        None, "Where the code grader runs code: docker, podman, an ARN, a URL or `local` (not isolated)."
    )
    failure_reward: float | None = setting(None, _FAILURE_REWARD, min=-MAX_REWARD, max=MAX_REWARD)
    concurrency: int = setting(64, "The most groups that are scored at once.", min=1)
    timeout: float = setting(DEFAULT_TIMEOUT, "Seconds that one may take.", positive=True)
    judge: JudgeConfig = JudgeConfig()


@dataclass(frozen=True, kw_only=True)
class CompareConfig(Config):
    store: str = setting(GatewayConfig.store, "The store that has the runs.")
    journal: str | None = setting(None, _RUNS_FOLDER)
    as_json: bool = setting(False, "Print the result as JSON, with every changed task.", flag="json")
