"""Rewards what happened to the orders. What the model says that it did counts for nothing."""

from typing import Any

import rolltap


@rolltap.evaluator
def right_orders(task: dict[str, Any], result: dict[str, Any]) -> bool:
    expected = {name: order | task["changes"].get(name, {}) for name, order in task["orders"].items()}
    return result["state"]["orders"] == expected
