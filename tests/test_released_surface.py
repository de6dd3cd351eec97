"""A program that was written against a release keeps working."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.surface import surface

# Trainers load these by their paths. Their modules import the trainer, so only the source can be read here.
HOOKS = [
    ("rolltap_trainers.slime", "generate"),
    ("rolltap_trainers.slime", "keep_group"),
    ("rolltap_trainers.slime", "normalize_rewards"),
    ("rolltap_trainers.verl.agent_loop", "RolltapAgentLoop"),
    ("rolltap_trainers.skyrl", "RolltapGenerator"),
]


def test_every_released_flag_route_name_and_argument_remains():
    released = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert len(released) > 100
    assert sorted(set(released) - set(surface())) == []


@pytest.mark.parametrize(("module", "name"), HOOKS)
def test_every_released_hook_remains(module, name):
    source = Path(importlib.util.find_spec(module).origin).read_text()
    assert re.search(rf'(?:def|class) {name}\b|"{name}"', source)
