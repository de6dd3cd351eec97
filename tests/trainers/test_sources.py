"""`rolltap train --from`, `--follow`, `--loss sft` and `--teacher`, with a fake learner."""

import json
import signal
from statistics import fmean

import httpx
import msgspec
import numpy as np
import pytest

import rolltap
from rolltap.errors import EngineUnavailable, SetupError
from rolltap.sampling import Sampling
from rolltap.sessions.records import UNTRAINED_LABELS
from rolltap.utils import retry
from rolltap_trainers.groups import rollouts_of
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.returns import RunningBaseline
from rolltap_trainers.rows import TurnSpan, rows_of
from rolltap_trainers.selection import Objective, weigh
from rolltap_trainers.sources import recorded
from rolltap_trainers.sources.index import Index
from tests.support import models, tables, trainees
from tests.support.commands import invoke, metrics_in
from tests.support.fake_learner import LOGPROB, FakeEngine, weights_in
from tests.support.learning import FakeTeacher, rated_app, trained_text
from tests.support.processes import ROOT
from tests.support.provider import provider
from tests.support.rig import WEIGH, assistant, user
from tests.support.trainees import TWO_TURNS

# With these settings, a follower releases each of its candidates.
VALIDATED = {"val_tasks": [{"prompt": "Hi", "answer": "never"}]}


@pytest.fixture
def updates(learner):
    return learner.updates


@pytest.fixture
def app(tmp_path):
    with rated_app(models.SMOLLM2, tmp_path / "app", FakeEngine()) as call:
        yield call


@pytest.fixture
def train(learner, tmp_path):
    def run(*flags):
        fixed = ["--model", models.SMOLLM2, "--store", tmp_path / "run", "--groups", 2, "--group-size", 2]
        return invoke("train", *fixed, *flags)

    return run


@pytest.fixture
def teacher():
    with FakeTeacher(models.tokenizer(models.SMOLLM2)) as server:
        yield server


def test_a_store_is_learned_from_in_one_pass(app, fake_train, learner, tmp_path):
    rewards = {app(number, 2**number, key=f"s{number}"): 2**number for number in range(8)}
    run = fake_train(from_=tmp_path / "app")
    assert [(line["step"], line["rows"]) for line in run.metrics] == [(0, 4), (1, 4)]
    assert sorted(learner.weights[0] + learner.weights[1]) == [f"s{number}" for number in range(8)]
    seen = []
    for line, rows in zip(run.metrics, learner.updates, strict=True):
        seen += [rewards[row.session_id] for row in rows]
        assert line["reward"] == fmean(seen[-4:])
        assert all((row.advantage > 0) == (rewards[row.session_id] > fmean(seen)) for row in rows)
    assert (run.config["from"], run.config["loss"], run.config["steps"]) == (
        str(tmp_path / "app"),
        "tis",
        None,
    )


def test_further_passes_and_a_resume_take_each_rollout_once_a_pass(app, fake_train, learner, tmp_path):
    sessions = sorted(app(number, number) for number in range(8))
    fake_train(from_=tmp_path / "app", steps=4, run_id="whole")
    whole = learner.weights
    assert sorted(whole[0] + whole[1]) == sorted(whole[2] + whole[3]) == sessions
    assert whole[:2] != whole[2:]
    for steps in (1, 3, 4):
        fake_train(from_=tmp_path / "app", steps=steps, run_id="parts")
    assert learner.weights == whole


@pytest.mark.parametrize("metrics", [None, ["latency"], {"note": "text"}])
def test_an_apps_own_metrics_do_not_stop_a_run(make_rig, fake_train, metrics):
    rig = make_rig(None, models.SMOLLM2)
    for name, reward in (("odd", 0), ("plain", 1)):
        rig.open(name, metadata={"metrics": metrics if name == "odd" else {"clicks": 3}})
        rig.say("Hello.")
        rig.chat([user("Hi")], name)
        rig.finish(name, reward=reward)
    [line] = fake_train(from_=rig.store).metrics
    assert line["rows"] == 2
    assert {name: value for name, value in line.items() if name.startswith("agent/")} == {"agent/clicks": 3}


def test_following_waits_for_rewards_and_learns_each_once_across_a_restart(
    app, fake_train, learner, dead_url, tmp_path, monkeypatch
):
    sessions, shown = [], []

    def rate_another_reply(self, name, total=None, completed=0):
        if name == "waiting for rewards":
            shown.append((completed, total))
            sessions.append(app(len(sessions), len(sessions) % 2))

    monkeypatch.setattr(recorded, "_POLL_SECONDS", 0)
    monkeypatch.setattr(Reporter, "phase", rate_another_reply)
    settings = {"from_": tmp_path / "app", "follow": True, "engine": dead_url, "groups": 1, "val_every": 1}
    settings |= VALIDATED
    learner.on_update = lambda: len(learner.updates) == 1 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fake_train(**settings)
    # The second step was in no candidate, so it is taken again.
    run = fake_train(**settings, steps=4)

    assert shown == [(0, 2), (1, 2)] * 3
    assert weights_in(run.folder / "model") == [sorted(sessions[first : first + 2]) for first in (0, 2, 4)]


def test_following_takes_the_newest_first_and_a_corrected_reward_again(
    app, fake_train, learner, dead_url, tmp_path
):
    sessions = [app(number, number) for number in range(3)]
    learner.on_publish = lambda version: version == "1" and app.change_last_reward(-1)
    fake_train(
        from_=tmp_path / "app", follow=True, engine=dead_url, groups=1, steps=2, val_every=1, **VALIDATED
    )
    assert [{row.session_id: row.reward for row in rows} for rows in learner.updates] == [
        {sessions[1]: 1, sessions[2]: 2},
        {sessions[0]: 0, sessions[2]: -1},
    ]


def test_sft_takes_each_chat_once_and_validates_on_the_others(fake_train, learner, tmp_path):
    chats = [{"messages": [user(f"Say {number}."), assistant(f"It is {number}.")]} for number in range(10)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    before, *steps, after = fake_train(from_=tmp_path / "chats.jsonl", loss="sft", val_size=2).metrics
    assert (before["val_loss"], [step["rows"] for step in steps], after["val_loss"]) == (1, [4, 4], 1 / 3)
    texts = {trained_text(row) for rows in learner.updates for row in rows}
    assert len(texts) == 8 and texts < {f"It is {number}.<|im_end|>" for number in range(10)}
    for rows in learner.updates:
        assert sum(row.weight * row.trained_tokens for row in rows) == pytest.approx(1)


def test_sft_renders_its_chats_with_the_templates_defaults(fake_train, learner, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{{ mood }}" + models.trl_template("qwen2_5").read_text())
    chat = {"messages": [user("Hi."), assistant("Hello.")]}
    chats = [chat, chat | {"chat_template_kwargs": {"mood": "glad"}}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    settings = {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}
    fake_train(from_=tmp_path / "chats.jsonl", loss="sft", **settings)
    texts = [models.tokenizer(models.SMOLLM2).decode(row.token_ids) for row in learner.updates[0]]
    assert sorted(text[:4] for text in texts) == ["calm", "glad"]


def distil(fake_train, tasks, teacher, **settings):
    settings |= {"agent": trainees.two_conversations, "estimator": "none", "group_size": 1, "val_size": 0}
    return fake_train(tasks, teacher=teacher.url, teacher_weight=2, **settings)


def test_a_teacher_gives_each_token_its_advantage_and_its_outage_is_waited_out(
    fake_train, learner, teacher, tasks
):
    learner.on_publish = lambda version: version == "1" and teacher.refuse(3)
    run = distil(fake_train, tasks, teacher, steps=2)
    assert teacher.refused == 3
    for line, rows in zip(run.metrics, learner.updates, strict=True):
        gains = [row.loss_mask * (teacher.logprobs(row.token_ids) - LOGPROB) for row in rows]
        assert len(rows) == 4 and np.abs(np.concatenate(gains)).max() > 0.1
        for row, gain in zip(rows, gains, strict=True):
            assert row.token_advantages() == pytest.approx(2 * gain)
        assert line["teacher_kl"] == pytest.approx(-np.concatenate(gains).sum() / 12)


def test_a_teacher_that_stays_down_stops_the_run_with_a_checkpoint(
    fake_train, learner, teacher, tasks, tmp_path, monkeypatch
):
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 0)
    learner.on_publish = lambda version: version == "1" and teacher.refuse(100)
    with pytest.raises(EngineUnavailable, match="it answered 503"):
        distil(fake_train, tasks, teacher, steps=2)
    [checkpoint] = tmp_path.glob("run/runs/*/checkpoints/*")
    assert (checkpoint.name, len(weights_in(checkpoint))) == ("step-000001", 1)


def test_samples_that_cannot_be_corrected_are_counted_and_left_out_unless_asked_for(
    app, train, updates, tmp_path
):
    app(0, 0, temperature=0)
    app(1, 1, top_p=0.5)
    with pytest.raises(SetupError, match=r"inexact \(2\).*--keep-inexact"):
        train("--from", tmp_path / "app")
    app(2, 0)
    app(3, 1)
    said = " ".join(train("--from", tmp_path / "app", "--run-id", "exact").split())
    assert "Left out: inexact (2)" in said and "sampled with greedy, top_p" in said
    train("--from", tmp_path / "app", "--keep-inexact")
    assert [len(rows) for rows in updates] == [2, 4]
    assert sorted(row.constrained().any() for row in updates[1]) == [False, False, True, True]


@pytest.mark.parametrize(
    ("sampling", "mode", "expected"),
    [
        ({"temperature": 0.7, "top_p": 1, "top_k": 0, "seed": 1, "stop": ["x"]}, "temperature", None),
        ({"temperature": 0.7}, "raw", "temperature"),
        ({"top_k": 20}, "processed", "top_k"),
        ({"presence_penalty": 1}, "temperature", "presence_penalty"),
        ({"json_schema": "{}"}, "raw", "json_schema"),
    ],
)
def test_what_makes_a_turn_inexact(sampling, mode, expected):
    turn = TurnSpan(slice(1, 2), sampling=msgspec.convert(sampling, Sampling), logprob_mode=mode)
    assert turn.inexact_parameter == expected


def test_rollouts_with_no_group_are_compared_with_the_latest_such():
    baseline = RunningBaseline()

    def centred(*rewards, group=None):
        rows = [tables.row(str(number), reward, group=group) for number, reward in enumerate(rewards)]
        weighed = weigh(rollouts_of(tables.table(*rows)), Objective("grpo-no-std"), baseline=baseline)
        return [row.advantage for row in weighed]

    assert centred(1, 0) == [0.5, -0.5]
    assert centred(9, 7, group="g") == [1, -1]
    assert centred(1, 1) == [0.25, 0.25]
    centred(*[5] * 256)
    assert centred(5) == [0]


def test_the_index_follows_rewards_groups_and_merges(make_rig):
    rig = make_rig()
    for name in "abc":
        rig.say("Hello.")
        rig.chat([user("Hi")], name)
        rig.finish(name)
    index = Index(str(rig.store), (), ["train"], ())
    assert [entry.skip_reason for entry in index.refresh()] == ["unscored"] * 3
    invoke("merge", rig.store)
    rig.http.post("/sessions/b/reward", json={"reward": 1, "group_id": "g"}).raise_for_status()
    [entry] = index.refresh()
    assert (entry.session_id, entry.has_group, entry.skip_reason) == ("b", True, None)
    assert [(lesson.turn, lesson.rewards) for lesson in entry.lessons] == [(None, (1,))]
    assert [table["reward"].to_pylist() for table in index.load([entry])] == [[1]]
    assert index.refresh() == []


def test_a_store_of_the_first_release_is_learned_from(train, updates):
    store = ROOT / "tests/stores/v1/store"
    train("--from", store, "--discount", 0.9)
    learned = {row.token_ids.tobytes() for rows in updates for row in rows}
    assert learned and learned <= {row.token_ids.tobytes() for row in rows_of(rolltap.read(store))}


def test_sft_renders_tool_calls_as_the_gateway_would_have_recorded_them(make_rig, train, updates, tmp_path):
    rig = make_rig(model=models.SMOLLM2, template="qwen2_5")
    call = '<tool_call>\n{"name": "weigh", "arguments": {"item": "%s"}}\n</tool_call>'
    rig.say(f"{call % 'pear'}\n{call % 'plum'}", "Light.")
    messages = [user("Weigh them.")]
    messages.append(rig.chat(messages, tools=[WEIGH]))
    messages += [
        {"role": "tool", "tool_call_id": made["id"], "content": "1 g"} for made in messages[1]["tool_calls"]
    ]
    rig.chat(messages, tools=[WEIGH])
    [recorded] = rig.finish(reward=1)
    invoke("export", rig.store, tmp_path / "chats.jsonl")
    for source in (tmp_path / "chats.jsonl", rig.store):
        train("--from", source, "--loss", "sft", "--chat-template", rig.template)
    [rendered], [stored] = updates
    assert (stored.token_ids.tolist(), stored.loss_mask.tolist()) == (
        recorded["token_ids"],
        recorded["loss_mask"],
    )
    # The scripted engine cuts words oddly, so only the text is the same.
    assert rig.text(rendered.token_ids.tolist()) == rig.text(recorded["token_ids"])
    assert trained_text(rendered) == trained_text(stored)


def test_sft_on_the_best_of_a_providers_evaluation(train, updates, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text('{"prompt": "2+2?", "answer": 4}\n{"prompt": "3+3?", "answer": 6}\n')
    replies = iter(["4", "5", "7", "8"])
    with provider(lambda body: next(replies)) as served:
        flags = f"--base-url {served.url} --model big --attempts 2 --concurrency 1 --split test"
        invoke("eval", tasks, *flags.split(), "--store", tmp_path / "eval")
    with pytest.raises(SetupError, match=r"in the split test \(4\).*--from-split"):
        train("--from", tmp_path / "eval", "--loss", "sft")
    with pytest.raises(SetupError, match="only --loss sft can use"):
        train("--from", tmp_path / "eval", "--from-split", "test")
    assert "below the minimum reward (3)" in train(
        "--from", tmp_path / "eval", "--from-split", "test", "--loss", "sft"
    )
    assert [trained_text(row) for row in updates[0]] == ["4<|im_end|>"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Say what to learn from"),
        ("TASKS --from STORE", "not both"),
        ("--from nowhere", "not a Rolltap store"),
        ("--from TASKS", "for chats --loss sft"),
        ("--from TASKS --loss sft", "line 1: it is not a chat"),
        ("--from STORE --follow", "URL as --engine"),
        ("--from STORE --engine DEAD", "only for --follow"),
        ("--from STORE --temperature 0.5", "--temperature has no effect with --from"),
        ("--from STORE --loss sft --follow", "--follow has no effect with --loss sft"),
        ("--from STORE --backend tinker", "cannot honour --from"),
        (f"--from STORE --model {models.SMOLLM3}", "of another tokenizer"),
        ("TASKS --loss sft", "with --from"),
        ("TASKS --follow", "no effect without --from"),
        ("TASKS --estimator none", "Give a --teacher"),
        ("TASKS --backend slime --discount 0.9", "cannot honour --discount"),
        (f"TASKS --teacher {models.SMOLLM3}", "tokenizer is not that of"),
        ("--from STORE --val-size 2", "--val-size has no effect with --from and no --val-tasks"),
        ("--from STORE --val-every 2", "--val-every has no effect with --from and no --val-tasks"),
        ("--from STORE --val-tasks TASKS --val-size 0", "--val-tasks has no effect with --val-size 0"),
        ("--from STORE --val-tasks TASKS --val-size 21", "has only 20 to validate on"),
    ],
)
def test_what_does_not_go_together_is_refused(train, tasks, dead_url, flags, message):
    names = {"TASKS": tasks, "DEAD": dead_url, "STORE": ROOT / "tests/stores/v1/store"}
    with pytest.raises(SetupError, match=message):
        train(*(names.get(word, word) for word in flags.split()))


def test_a_teacher_that_cannot_be_reached_is_found_before_the_model_is_loaded(
    train, learner, tasks, dead_url
):
    with pytest.raises(EngineUnavailable, match="Check --teacher"):
        train(tasks, "--teacher", dead_url)
    assert learner.published == []


def test_tasks_validate_what_is_learned_from_a_store(train, tasks, tmp_path):
    flags = f"--agent {TWO_TURNS} --max-tokens 3 --val-size 2 --steps 2 --estimator reinforce"
    train("--from", ROOT / "tests/stores/v1/store", "--val-tasks", tasks, *flags.split())
    before, *steps, after = metrics_in(tmp_path / "run")
    assert (before["val_scored"], len(steps), after["val_scored"]) == (2, 2, 2)
    assert set(rolltap.read(tmp_path / "run")["split"].to_pylist()) == {"validation"}


def with_side_calls(rig):
    """Record a group whose worse rollout has the better judge's reward, and a lone call for a title."""
    for name, reward in (("good", 1), ("poor", 0.5)):
        rig.open(name, group_id="g")
        for label in ("main", "side", "judge", "user"):
            rig.say(f"{name} {label}")
            rig.chat([user(f"As {label}.")], name, extra_headers={"X-Rolltap-Label": label})
        rig.finish(name, reward=reward, rewards={"judge": 9 - reward})
    rig.say("lone side")
    rig.chat([user("A title.")], "lone", extra_headers={"X-Rolltap-Label": "side"})
    rig.finish("lone", reward=1)


@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        ("", {"good main", "poor main"}),
        ("--train-label user", {"good main", "poor main", "good user", "poor user"}),
        ("--loss sft", {"good main"}),
        ("--loss sft --train-label side", {"good main", "good side", "lone side"}),
    ],
)
def test_only_the_policys_calls_in_a_store_are_learned(make_rig, train, updates, flags, trained):
    rig = make_rig(None, models.SMOLLM2)
    with_side_calls(rig)
    train("--from", rig.store, *flags.split())
    assert {trained_text(row).removesuffix("<|im_end|>") for rows in updates for row in rows} == trained


def test_the_index_knows_rewards_and_skip_reasons_by_the_trained_rows(make_rig):
    rig = make_rig(None, models.SMOLLM2)
    with_side_calls(rig)
    rig.say("main", "judge")
    for label in ("main", "judge"):
        rig.chat([user(label)], "judged", extra_headers={"X-Rolltap-Label": label})
    rig.finish("judged", rewards={"judge": 9})
    entries = Index(str(rig.store), (), ["train"], UNTRAINED_LABELS).refresh()
    assert {entry.session_id: entry.skip_reason or entry.reward for entry in entries} == {
        "good": 1,
        "poor": 0.5,
        "lone": "labelled side",
        "judged": "unscored",
    }


def forking(task, config):
    """Two conversations go on from a simulated user's turn and a shared reply."""

    def ask(messages, label):
        headers = {"Authorization": f"Bearer {config.api_key}", "X-Rolltap-Label": label}
        url, body = f"{config.base_url}/chat/completions", {"model": "big", "messages": messages}
        reply = httpx.post(url, json=body, headers=headers, timeout=60).raise_for_status()
        return [*messages, reply.json()["choices"][0]["message"]]

    shared = ask([*ask([user("customer")], "user"), user("shared")], "main")
    for branch in ("left", "right"):
        ask([*shared, user(branch)], "main")
    return {"reward": 1}


def test_sft_on_a_providers_forked_conversation_trains_each_turn_once(train, updates, tmp_path):
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text('{"prompt": "Go."}\n')
    with provider(lambda body: body["messages"][-1]["content"].upper()) as served:
        flags = f"--base-url {served.url} --model big --agent {__name__}:forking --split train"
        invoke("eval", tasks, *flags.split(), "--store", tmp_path / "eval")
    train("--from", tmp_path / "eval", "--loss", "sft")
    assert sorted(map(trained_text, updates[0])) == ["RIGHT<|im_end|>", "SHARED<|im_end|>LEFT<|im_end|>"]
