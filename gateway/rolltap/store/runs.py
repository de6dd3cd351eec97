"""Manages a run's folder in a store, which holds its settings, its logs and its checkpoints."""

import json
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import msgspec

from rolltap.errors import SetupError, without_credentials
from rolltap.utils.files import make_folder
from rolltap.utils.json import Json
from rolltap.utils.json_lines import JsonLines
from rolltap.utils.settings import Setting

_RUN_ID = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def new_run_id(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class Run:
    """A run is one evaluation or training job, including every time that it was resumed.

    Attributes:
        id: The run's name, which is also the `run_id` of its rows.
        folder: The folder that holds the run's files.
        model: The path or URL of the trained model, in a run that `rolltap.train` has returned.
    """

    def __init__(self, store: Path, run_id: str) -> None:
        """Refer to a run in `store`, which is the store's folder or, for a store on S3, its journal's."""
        self.id = run_id
        self.store = store.absolute()
        # The ID is escaped, because a trainer may give its run any name.
        self.folder = self.store / "runs" / quote(run_id, safe="")
        self.model: str | None = None

    @classmethod
    def named(cls, store: Path, run_id: str) -> Self:
        """Return the run with an ID that a user chose, and refuse an ID that is not a plain name."""
        if not _RUN_ID.fullmatch(run_id):
            raise SetupError(f"A run ID has up to 100 letters, digits and `_.-`, unlike {run_id!r}.")
        return cls(store, run_id)

    @classmethod
    def all(cls, store: Path) -> list[Self]:
        return [cls(store, unquote(folder.name)) for folder in sorted(store.glob("runs/*/"))]

    @property
    def config(self) -> Json:
        """Return the settings of the run's latest start, by their names in `rolltap.toml`."""
        path = self.folder / "config.json"
        return msgspec.json.decode(path.read_bytes(), type=Json) if path.exists() else {}

    @property
    def metrics(self) -> list[Json]:
        """Return the metrics of each training step and of each validation, in order."""
        return self.metrics_log().read(skip_damaged=True)

    def metrics_log(self) -> JsonLines[Json]:
        # Release 0.1 may have logged NaN, which only Python's own decoder reads.
        return JsonLines(self.folder / "metrics.jsonl", json.loads)

    def log(self, name: str, record_type: Any) -> JsonLines[Any]:
        """Return the run's JSON Lines log of this name, whose lines are decoded as `record_type`."""
        return JsonLines(self.folder / f"{name}.jsonl", msgspec.json.Decoder(record_type).decode)

    def create(self) -> None:
        self.write_files({})

    def write_config(
        self,
        tasks: str | None,
        settings: Iterable[Setting],
        sets: Mapping[str, float] | None = None,
        val_sets: Mapping[str, float] | None = None,
    ) -> None:
        """Write the settings to `config.json`, without secret keys or the passwords in URLs.

        `sets` and `val_sets` have the weight of each task set by its name, where a run has several.
        """
        values = {setting.key: setting.value for setting in settings if not setting.definition.secret}
        values |= {name: weights for name, weights in (("sets", sets), ("val_sets", val_sets)) if weights}
        if command := values.get("agent_command"):
            values["agent_command"] = without_credentials(command, is_command=True)
        text = msgspec.json.encode({"tasks": tasks} | values, enc_hook=str).decode()
        self.write_files({"config.json": msgspec.json.format(without_credentials(text)) + "\n"})

    def write_files(self, texts: dict[str, str]) -> None:
        """Create the run's folder if it is missing, and write each text to the file of its name."""
        try:
            make_folder(self.store, private=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (self.folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise SetupError(f"Cannot write to {self.folder}: {error}. Choose another --store.") from None

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, folder={str(self.folder)!r}, model={self.model!r})"
