"""The options that several commands share. Each flag is also a ROLLTAP_* variable."""

import resource
from pathlib import Path
from typing import Annotated, Any

import typer

from rolltap.config import EngineType, History
from rolltap.sampling import LogprobMode


def option(name: str, help: str, **details: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"ROLLTAP_{name.upper().replace('-', '_')}", help=help, **details)


Model = Annotated[str, option("model", "A Hugging Face model name, or a folder.")]
Engines = Annotated[
    list[str] | None,
    option("engine", "An engine's URL; repeat it for more. Without it, the model runs here."),
]
EngineKind = Annotated[EngineType, option("engine-type", "What serves at the engine's URL.")]
EngineKey = Annotated[str | None, option("engine-key", "The engine's API key, if it has one.")]
EngineModel = Annotated[
    str | None, option("engine-model", "The policy's name on the engine, if it is served as a LoRA adapter.")
]
Store = Annotated[str, option("store", "The folder for the journal and the shards, or s3://bucket/prefix.")]
ExistingStore = Annotated[str, typer.Argument(help="The store: a folder, or s3://bucket/prefix.")]
Journal = Annotated[Path | None, option("journal", "With a store on S3, the local folder for the journal.")]
HistoryPolicy = Annotated[
    History,
    option("history", "append keeps sampled thinking in context; template shows what a plain server would."),
]
ChatTemplate = Annotated[
    Path | None, option("chat-template", "A Jinja file to use instead of the tokenizer's.")
]
ToolFormat = Annotated[
    str | None,
    option("tool-format", "A call format's name, or module:object for your own, instead of the probed one."),
]
FetchImages = Annotated[bool, option("fetch-images", "Download the image URLs that agents send.")]
Logprobs = Annotated[
    LogprobMode | None,
    option("logprob-mode", "What the engine's logprobs mean, if it is not set up as by default."),
]
RoutedExperts = Annotated[
    bool, option("routed-experts", "Record a mixture-of-experts model's routing, for replay in training.")
]
MaxContext = Annotated[
    int | None, option("max-context", "The context window, if lower than the engine's or not reported.")
]


def raise_file_limit() -> None:
    """Each call in flight holds two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 1 << 20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
