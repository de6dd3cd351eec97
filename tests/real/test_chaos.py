import pytest

from bench import chaos

pytestmark = pytest.mark.real


async def test_kills_and_engine_faults_lose_nothing_and_train_nothing_wrong(tmp_path):
    found = await chaos.run(str(tmp_path), turns=640, kills=3, seed=0)
    assert found["answered turns"] >= 640 and found["kills"] == 3
    assert {name: found[name] for name in chaos.MUST_BE_ZERO if found[name]} == {}
