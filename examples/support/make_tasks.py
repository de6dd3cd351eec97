"""Writes tasks.jsonl: invented customers, their orders, what they want, and what the policy allows."""

import json
import random
from pathlib import Path
from typing import Any

COUNT = 200
NAMES = "Ada Bram Cleo Dev Edda Finn Gita Hugo Ines Joss".split()
ITEMS = "backpack blanket clock kettle lamp mirror radio teapot toaster umbrella".split()
STREETS = ["Alder Road", "Birch Lane", "Cedar Street", "Hazel Way", "Rowan Avenue"]
# Each customer has an order of each kind, so only the conversation tells which one to change.
KINDS = ["pending", "also pending", "shipped", "recent", "old"]
dice = random.Random(0)


def order(kind: str, item: str, address: str) -> dict[str, Any]:
    if kind in ("recent", "old"):
        days = dice.randint(2, 30) if kind == "recent" else dice.randint(31, 60)
        return {"item": item, "status": "delivered", "days_ago": days}
    return {"item": item, "status": kind.removeprefix("also "), "address": address}


def task() -> dict[str, Any]:
    name = dice.choice(NAMES)
    email = f"{name.lower()}{dice.randint(10, 99)}@example.com"
    home, new_home = (f"{dice.randint(1, 99)} {street}" for street in dice.sample(STREETS, 2))
    ids = {kind: f"A{number}" for kind, number in zip(KINDS, dice.sample(range(100, 1000), 5), strict=True)}
    items = dict(zip(KINDS, dice.sample(ITEMS, 5), strict=True))
    # Every task needs one change, so that refusing everything never scores.
    wish, kind, change = dice.choice(
        [
            (f"You want to cancel the {items['pending']}.", "pending", {"status": "cancelled"}),
            (
                f"You want the {items['pending']} sent to {new_home}.",
                "pending",
                {"status": "redirected", "address": new_home},
            ),
            (f"You want a refund for the {items['recent']}.", "recent", {"status": "refunded"}),
            (
                f"You want a refund for the {items['old']}. If refused, insist once, then accept a voucher.",
                "old",
                {"status": "exchanged for a voucher"},
            ),
            (
                f"You want to cancel the {items['shipped']} and the {items['pending']}. "
                "If one is refused, insist once, then cancel only the other.",
                "pending",
                {"status": "cancelled"},
            ),
        ]
    )
    return {
        "system": Path("policy.md").read_text().strip(),
        "scenario": f"You are {name}, a shop's customer. Your email address is {email}. {wish}",
        # A small model may never end the conversation by itself.
        "user_turns": 5,
        "email": email,
        "orders": {ids[kind]: order(kind, items[kind], home) for kind in sorted(KINDS, key=ids.get)},
        "changes": {ids[kind]: change},
    }


Path("tasks.jsonl").write_text("".join(json.dumps(task()) + "\n" for _ in range(COUNT)))
