"""tests/stores has a store of each released format, as a killed gateway left it. Never write one anew."""

import json
import shutil

import pytest

import rolltap
from tests.support import models
from tests.support.commands import invoke
from tests.support.processes import ROOT
from tests.support.rig import WEIGH, user


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/stores").iterdir()), ids=lambda path: path.name)
def test_it_opens_whole_and_its_open_session_carries_on(folder, tmp_path, make_rig):
    store = shutil.copytree(folder / "store", tmp_path / "store")
    expected = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    assert len(expected) == 10

    def rows(**options):
        found = (
            rolltap.read(store, **options)
            .select(list(expected[0]))
            .sort_by([("session_id", "ascending"), ("row", "ascending")])
        )
        return json.loads(json.dumps(found.to_pylist(), default=str))

    assert rows(include_open=True) == expected
    assert rows(step=1) == [row for row in expected if row["step"] == 1]

    rig = make_rig(folder / "template.jinja", models.SMOLLM2)
    for name in ("merged-1", "published", "sealed", "discarded"):
        assert rig.post({"messages": [user("Hello.")]}, name).status_code == 410
    [main] = [row for row in expected if (row["session_id"], row["label"]) == ("open", "main")]
    rig.say("Gladly.")
    rig.chat([*json.loads(main["messages"]), user("Thanks.")], "open", tools=[WEIGH])
    assert rig.ledger[0].prompt[: len(main["token_ids"])] == main["token_ids"]
    rig.shard_rows()
    assert rows() == [row for row in expected if row["session_id"] != "open"]
    assert "No faults." in invoke("verify", store)
