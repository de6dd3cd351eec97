"""Which API keys are taken for secrets, and which for names."""

import base64
import random
import string
import uuid

import pytest

from rolltap.sessions.ids import Slot, home_of, names_nothing

NAMES = """
    rollout-1 task-17-attempt-3 user_42 my-company-key-123 django__django-11099-attempt-3 HumanEval_12
    sqlfluff__sqlfluff-1625-3f2a9c1b run-20260101T120000-task-5 gsm8k-train-00042-rollout-7 gsm8k-s100p17r3
    Qwen3-30B-A3B-step100-task17 rollout-1735689600123456789 SolveQuadraticEquationTask12 getUserByIdTask3
    rollout-3f2a9c1b77de step100task17attempt3 SWEBenchVerifiedGPT4 hello-world__AbC3dEf math-test-0017-0003
    alice.schmidt@example.com 2026-0101-1200-0001
""".split()
SECRETS = """
    3f2a9c1b77de40aa 3F2A9C1B77DE40AA91C05B6E8D24F713 key-3f2a9c1b77de40aa91c05b6e8d24f713
    12345678-1234-4234-8234-123456789012 rollout-0b9e6c1e-52c4-4f0a-9d3b-7a1f2e8c4d65 q7Zp/0xK+v2LmW9dTt4RbA==
    K7QX2-M9WPD-4HVTR-8BNCF-3JYLG 839201748392017483920174 app_live_Zk3Vq8Lm2Xw9Tb4R xkqjwzvbnmtrplsdfghq
""".split()


def test_words_numbers_and_short_hashes_are_names():
    assert [name for name in NAMES if names_nothing(name)] == []


def test_secrets_are_known_by_their_shape():
    assert [secret for secret in SECRETS if not names_nothing(secret)] == []


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.randbytes(16).hex(),
        lambda rng: str(uuid.UUID(bytes=rng.randbytes(16), version=4)),
        lambda rng: base64.b64encode(rng.randbytes(32)).decode(),
        lambda rng: base64.urlsafe_b64encode(rng.randbytes(32)).decode(),
        lambda rng: "".join(rng.choices(string.ascii_letters + string.digits, k=32)),
    ],
    ids=["hex", "uuid", "base64", "urlsafe", "alphanumeric"],
)
def test_generated_keys_name_nothing(draw):
    rng = random.Random(0)
    assert [key for key in (draw(rng) for _ in range(200)) if not names_nothing(key)] == []


def test_a_default_id_looks_like_a_secret_and_is_at_home_where_it_was_made():
    session_ids = [Slot(number, 3).new_session_id() for number in range(3)]
    assert all(map(names_nothing, session_ids))
    assert [home_of(session_id, 3) for session_id in session_ids] == [0, 1, 2]
