"""Judges an exception in this process by the same code with which an app judges its own."""

import runpy
from collections.abc import Callable, Iterator
from typing import Any

from rolltap.agentcore import agent_source

# The app's package needs AWS's SDK, so this one file is run and the package is not imported.
_shared = runpy.run_path(str(agent_source() / "rolltap_agent/evidence.py"))

causes: Callable[[BaseException], Iterator[BaseException]] = _shared["causes"]
is_from_sdk: Callable[[Any], bool] = _shared["is_from_sdk"]
is_model_call: Callable[[Any], bool] = _shared["is_model_call"]
is_outage: Callable[[BaseException, str | None], bool] = _shared["is_outage"]
model_status: Callable[[BaseException, str], int | None] = _shared["model_status"]
