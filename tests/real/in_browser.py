"""What a person does with the viewer. test_viewer.py runs these in a network namespace."""

import json
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest
from playwright.sync_api import expect

import rolltap
from tests.support import models, stores
from tests.support.browser import chromium
from tests.support.commands import invoke
from tests.support.processes import ROLLTAP, running
from tests.support.rig import assistant, call_text, result, think, tool, user
from tests.support.trainees import TWO_TURNS
from tests.support.vision import expand_as_qwen, noise, parts
from tests.viewer.support import log_releases

PATIENCE_MS = 90_000
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script><svg/onload=window.ran=1>"

expect.set_options(timeout=PATIENCE_MS)
s3 = stores.s3


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """The store of a real run: a small model, sampled and trained for three steps."""
    store = tmp_path_factory.mktemp("store")
    tasks = store / "tasks.jsonl"
    tasks.write_text("".join(json.dumps({"prompt": f"Task {number}"}) + "\n" for number in range(20)))
    flags = f"--agent {TWO_TURNS} --steps 3 --groups 3 --group-size 6 --max-tokens 6"
    invoke("train", tasks, "--model", tiny_model, "--store", store, *flags.split())
    return store


# Playwright runs an event loop in this thread, so the training comes first.
@pytest.fixture(scope="module")
def browser(trained):
    with chromium() as launched:
        yield launched


@pytest.fixture
def new_page(browser):
    problems, contexts = [], []

    def make(**options):
        contexts.append(browser.new_context(viewport={"width": 1366, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
        return page

    yield make
    for context in contexts:
        context.close()
    assert not problems


@contextmanager
def viewing(*arguments):
    with running([*ROLLTAP, "view", *arguments, "--port", 0], stdout=subprocess.PIPE) as process:
        yield next(line.strip() for line in process.stdout if "http://" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def shown(page, within):
    """The names and values in the tooltip or the inspector."""
    names, values = (page.locator(f"{within} {part}").all_text_contents() for part in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def test_from_the_overview_to_a_token(trained, new_page):
    rows, tokenizer = rolltap.read(trained).to_pylist(), models.tokenizer(models.SMOLLM2)
    page = new_page()
    with viewing(trained) as url:
        page.goto(url)
        expect(page.locator(".figure b").first).to_have_text(str(len(rows)))
        expect(page.get_by_role("heading", name="logprob_gap_max")).to_be_visible()
        page.get_by_role("link", name="Policy version").click()
        page.get_by_role("img", name="Mean reward, by Policy version").hover()
        expect(page.locator("#tip")).to_contain_text(re.compile(r"Policy version \d"))
        page.get_by_label("All splits").select_option("train")
        page.get_by_role("link", name="Step", exact=True).click()
        expect(page.locator(".figure b").first).to_have_text("54")
        page.get_by_role("img", name="Mean reward, by Step").click()

        step = [row for row in rows if (row["step"], row["split"]) == (1, "train")]
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{len(step)} sessions")
        page.get_by_label("Sort by Reward").click()
        expect(page.locator("[aria-sort]")).to_have_text("Reward")
        page.locator("tbody tr").first.get_by_title("Compare the rollouts").click()
        expect(page.locator(".rollout")).to_have_count(6)
        page.locator(".rollout [data-item]").first.click()

        [row] = [row for row in step if row["session_id"] in page.url]
        assert row["reward"] == max(other["reward"] for other in step)
        expect(page.locator(".message .role")).to_have_text(["user", "assistant"] * 2)
        page.get_by_role("link", name="Tokens", exact=True).click()
        expect(page.locator(".token.special").first).to_have_text("<|im_start|>")
        expect(page.locator(".token[data-shade]")).to_have_count(sum(row["loss_mask"]))
        at = row["turns"][1]["start"]
        page.locator(f"[data-position='{at}']").click()
        for place in ("#tip", ".inspector"):
            facts = shown(page, place)
            assert (facts["ID"], facts["Policy version"]) == (str(row["token_ids"][at]), "1")
            assert float(facts["Logprob"].split()[0]) == pytest.approx(row["logprobs"][at])
            assert json.loads(facts["Text"]) == tokenizer.decode(row["token_ids"][at])

        colleague = new_page()
        colleague.goto(page.url)
        expect(colleague.locator(".token.selected")).to_have_attribute("data-position", str(at))


def test_by_keyboard_alone_and_with_no_tokenizer(trained, new_page, tmp_path):
    shutil.copytree(trained / "shards", tmp_path / "shards")
    for path in (tmp_path / "shards").iterdir():
        table = pa.ipc.open_file(path.read_bytes()).read_all()
        table = table.replace_schema_metadata(table.schema.metadata | {b"model": b"/no/such/model"})
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    page = new_page(color_scheme="light")
    press = page.keyboard.press
    with viewing(tmp_path) as url:
        page.goto(url)
        expect(page.locator(".figure")).to_have_count(6)
        press("d")
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
        press("s")
        expect(page.locator("tbody tr")).to_have_count(50)
        press("]")
        expect(page.get_by_text("Page 2 of 2")).to_be_visible()
        row = rolltap.read(trained).to_pylist()[7]
        press("/")
        page.keyboard.type(row["session_id"][:13])
        expect(page.locator("tbody tr")).to_have_count(1)
        for key in ("Escape", "j", "Enter"):
            press(key)
        expect(page.locator(".message")).to_have_count(4)
        press("t")
        expect(page.locator("main .notice")).to_contain_text("--model")
        press("l")
        least = row["logprobs"].index(min(row["logprobs"]))
        expect(page.locator(".token.selected")).to_have_text(str(row["token_ids"][least]))
        press("ArrowLeft")
        assert shown(page, ".inspector")["Position"] == str(least - 1)


def test_live_behind_an_admin_key_with_images_and_forks(make_rig, tiny_qwen, new_page):
    rig = make_rig(None, tiny_qwen, admin_key="the-admin-key")
    rig.engine.expand = expand_as_qwen(rig.tokenizer)
    page, asked = new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{rig.url}/ui#/sessions")
    field = page.get_by_role("textbox", name="Admin key")
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_text("That is not the admin key.")).to_be_visible()
    field.fill("the-admin-key")
    field.press("Enter")
    expect(page.get_by_text("No sessions yet")).to_be_visible()

    key, question = rig.open("s1")["api_key"], user(parts("What is this?", noise(1, 96, 64)))
    rig.say("Noise 🧭 日本語.", "Yes.", "Then a cat.")
    page.get_by_role("link", name="s1").click()
    expect(page.get_by_text("no reply yet")).to_be_visible()
    reply = rig.chat([question], key)
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 96)
    page.locator(".message img").click()
    rig.chat([question, reply, user("Sure?")], key)
    expect(page.locator(".message")).to_have_count(4)
    expect(page.locator(".picture.whole")).to_be_visible()

    rig.chat([question, assistant("A cat."), user("Sure?")], key)
    rows = rig.finish(reward=0.5)
    expect(page.locator("main .status")).to_have_text("completed")
    expect(page.locator(".tree li li")).to_contain_text("edited_reply")
    expect(page.locator(".tree ins")).to_have_text("assistant: A cat.")
    expect(page.locator(".message").last).to_contain_text("Then a cat.")
    page.get_by_role("link", name="Row 0", exact=True).click()
    expect(page.locator(".message").last).to_contain_text("Yes.")
    page.keyboard.press("t")
    expect(page.locator("[data-kind=image] img")).to_be_visible()
    expect(page.locator(".token.special").first).to_be_visible()
    assert "".join(page.locator(".block").all_text_contents()) == rig.text(rows[0]["token_ids"])
    assert all(url.removeprefix("blob:").startswith(rig.url) and "admin-key" not in url for url in asked)


def test_a_late_reward_shows_with_its_turns_reason_and_metrics(make_rig, new_page):
    rig = make_rig(model=models.SMOLLM2)
    rig.say("One.", "Two.")
    rig.chat([user("Count."), assistant("Zero."), user("Go on.")])
    rig.chat([user("Count."), assistant("Zero."), user("Go on."), assistant("One."), user("More.")])
    rig.finish()
    page = new_page()
    page.goto(f"{rig.url}/ui#/sessions")
    page.get_by_role("link", name="s1").click()
    expect(page.locator(".message")).to_have_count(6)
    body = {"reward": 1, "turn_rewards": [-0.25, None], "reason": MARKUP, "metrics": {"politeness": 0.5}}
    rig.http.post("/sessions/s1/reward", json=body).raise_for_status()
    expect(page.locator("aside")).to_contain_text(MARKUP)
    expect(page.locator("aside")).to_contain_text("politeness")
    expect(page.locator(".message", has_text=re.compile("reward .0.25"))).to_contain_text("One.")
    expect(page.locator("aside .card").first.locator("dd")).to_have_text(["1", "-0.25", "0.75"])
    expect(page.locator(".branch .sum")).to_have_text("outcome 1 + turns -0.25")
    page.keyboard.press("t")
    expect(page.locator(".passage .earned")).to_have_text(["reward -0.25"])


def test_markup_stays_text_even_without_the_content_security_policy(make_rig, new_page):
    rig = make_rig(model=models.SMOLLM2)
    tools = [tool(MARKUP, **{MARKUP: {"type": "string"}})]
    names = dict.fromkeys(("group_id", "run_id", "task_id", "split"), MARKUP)
    rig.open(metadata={MARKUP: MARKUP, "nested": [MARKUP]}, **names)
    rig.say(MARKUP, think(MARKUP, MARKUP + call_text(MARKUP, **{MARKUP: MARKUP})), MARKUP)
    rig.chat([user("<b>" + MARKUP)], tools=tools)
    reply = rig.chat([user(MARKUP)], tools=tools)
    rig.chat([user(MARKUP), reply, result(reply["tool_calls"][0], MARKUP)], tools=tools)
    rig.finish(reward=1, status="failed", cause=MARKUP, reason=MARKUP)

    page = new_page(bypass_csp=True)

    def stays_text(*places):
        for place in places:
            expect(page.locator(place).first).to_contain_text(MARKUP)
        assert page.locator("body script, body [onerror], body [onload], main img").count() == 0
        assert page.evaluate("window.ran") is None

    page.goto(f"{rig.url}/ui/")
    stays_text(".ranking", ".legend", "select")
    page.locator(".ranking a").first.click()
    stays_text("td.name", "td.said", "td.state", ".tag")
    page.get_by_title("Compare the rollouts").click()
    stays_text("h1", ".rollout .call > b", ".rollout .scoring")
    page.locator("[data-item]").click()
    stays_text(
        "[data-role=user]",
        "[data-role=tool]",
        ".reasoning",
        ".call > b",
        "summary",
        "aside .mono dt",
        "aside .mono dd",
    )
    page.keyboard.press("t")
    stays_text(".passages")
    page.keyboard.press("a")
    stays_text(".card h2", ".kinds tbody th", "td.id", "td.asked")
    page.locator("[data-item]").click()
    stays_text(".sides .call > b", "h1", ".facts")

    # The check can fail: here the same text, parsed as markup, does run.
    page.evaluate("markup => document.body.insertAdjacentHTML('beforeend', markup)", MARKUP)
    page.wait_for_function("window.ran === 1")


def play(rig, name, reward, said="Done.", status=None, cause=None, **spec):
    rig.open(name, **spec)
    rig.say(said)
    rig.chat([user("Go.")], name)
    outcome = {"reward": reward, "status": status, "cause": cause}
    rig.http.post(f"/sessions/{name}/finish", json=outcome).raise_for_status()


def test_from_a_runs_tasks_to_an_early_and_a_late_answer(rig, new_page):
    run = rolltap.Run(Path(rig.store), "r")
    run.write_config("two", [], {"sums": 1, "words": 1})
    rewards = {"sums/easy": [1, 1, 1], "sums/learned": [0, 0.5, 1], "words/hard": [0, 0, 0.5]}
    for task, by_step in rewards.items():
        for step, reward in enumerate(by_step):
            spec = {"run_id": "r", "task_id": task, "step": step, "group_id": f"{task}/{step}"}
            for attempt in range(2):
                name = f"{task[-4:]}-{step}-{attempt}"
                play(rig, name, reward, f"Said in {name}.", attempt=attempt, **spec)
    page = new_page()
    page.goto(f"{rig.url}/ui/#/tasks")
    expect(page.locator(".kinds tbody th")).to_have_text(["sums · train", "words · train"])
    expect(page.locator(".kinds tbody td:not(.shares)")).to_have_text(list("110001"))
    page.get_by_label("Solved from reward").fill("0.5")
    expect(page.locator(".kinds tbody td:not(.shares)")).to_have_text(list("110010"))
    page.get_by_label("Sort by Change").click()
    expect(page.locator("td.id")).to_have_text(["sums/learned", "words/hard", "sums/easy"])
    page.locator(".kinds tbody tr").first.locator("td a").last.click()
    expect(page.locator("td.id")).to_have_text(["sums/learned"])

    page.locator("[data-item]").click()
    replies = page.locator(".sides [data-role=assistant] > .text")
    expect(replies).to_have_text(["Said in rned-0-0.", "Said in rned-2-0."])
    early, late = (side.bounding_box() for side in page.locator(".sides .rollout").all())
    assert early["y"] == late["y"] and early["x"] + early["width"] < late["x"]
    page.keyboard.press("]")
    expect(replies).to_have_text(["Said in rned-0-1.", "Said in rned-2-1."])
    page.get_by_label("Last step").select_option("1")
    expect(replies).to_have_text(["Said in rned-0-0.", "Said in rned-1-0."])
    page.get_by_role("link", name="Its group").last.click()
    expect(page.locator(".rollouts .reward")).to_have_text(["0.5", "0.5"])
    page.get_by_role("link", name="sums/learned", exact=True).click()
    expect(replies).to_have_text(["Said in rned-0-0.", "Said in rned-2-0."])


def test_a_click_on_a_chart_that_was_drawn_anew_opens_the_step_pointed_at(rig, new_page):
    for step in range(3):
        play(rig, f"s{step}", step, step=step)
    page = new_page()
    page.goto(f"{rig.url}/ui/")
    expect(page.locator(".figure b").first).to_have_text("3")
    box = page.get_by_role("img", name="Mean reward, by Step").bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 20)
    play(rig, "s3", 3, step=3)
    expect(page.locator(".figure b").first).to_have_text("4")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("tbody td.id")).to_have_text(["s0"])


def test_a_group_goes_on_updating_and_tells_its_attempts_apart(rig, new_page):
    play(rig, "a", 0.9996, "It is seven.\n" + "So.\n" * 90, group_id="g", attempt=0)
    play(rig, "b", 5, "It is nine.", "excluded", group_id="g", attempt=1)
    page = new_page()
    page.goto(f"{rig.url}/ui/#/sessions")
    page.get_by_title("Compare the rollouts").first.click()
    expect(page.locator(".rollout [data-item]")).to_have_text(["a", "b"])

    play(rig, "c", 1, "It is eight.", group_id="g", attempt=2)
    expect(page.locator(".rollout [data-item]")).to_have_text(["c", "a", "b"])
    expect(page.locator(".rollout .reward")).to_have_text(["1", "0.9996", "5"])
    expect(page.locator(".rollout header .muted")).to_have_text(["attempt 2", "attempt 0", "attempt 1"])
    expect(page.locator(".rollout .diff").last.locator("del, ins")).to_have_text(
        ["It is eight.", "It is nine."]
    )
    page.locator(".rollouts").evaluate("cards => cards.scrollTo(0, 1e6)")
    assert page.locator(".rollouts").evaluate("cards => cards.scrollTop") > 0
    expect(page.locator(".rollout > header").nth(1)).to_be_in_viewport()


def test_lists_match_their_counts_and_back_restores_the_search_and_the_place(rig, new_page):
    cause = "a_very_long_cause_" * 8
    for number in range(40):
        status = {0: "failed", 1: "excluded"}.get(number % 10)
        play(rig, f"s{number}", number / 40, status=status, cause=status and cause)
    page = new_page()
    heading, search = page.get_by_role("heading", level=1), page.get_by_role("searchbox")
    page.goto(f"{rig.url}/ui/")
    expect(page.locator(".figure b").first).to_have_text("40")
    expect(page.locator(".ranking .name").first).to_have_attribute("title", cause)
    page.get_by_role("link", name="Not completed").click()
    expect(heading).to_have_text("8 sessions")

    page.get_by_role("link", name="Clear filters").click()
    search.fill("s39")
    expect(heading).to_have_text("1 session")
    page.go_back()
    expect(heading).to_have_text("8 sessions")
    expect(search).to_have_value("")
    page.get_by_label("Reward ≥").press_sequentially(".5")
    expect(heading).to_have_text("4 sessions")

    page.get_by_role("link", name="Clear filters").click()
    expect(heading).to_have_text("40 sessions")
    last = page.locator("tbody [data-item]").last
    last.click()
    expect(page.locator(".message")).to_have_count(2)
    page.go_back()
    expect(last).to_be_in_viewport()
    assert page.evaluate("scrollY") > 0
    page.keyboard.press("k")
    expect(page.locator("tbody [data-item]").nth(38)).to_be_focused()

    search.fill("s39 ")
    expect(heading).to_have_text("1 session")
    page.locator("td.said").click()
    page.get_by_role("link", name="Sessions /").click()
    expect(heading).to_have_text("1 session")


def test_four_runs_have_four_colours_and_their_metrics_name_them(rig, new_page):
    runs = [f"run-{number}" for number in range(4)]
    for run in runs:
        (rig.store / "runs" / run).mkdir(parents=True)
        (rig.store / "runs" / run / "metrics.jsonl").write_text('{"step": 0, "loss": 0.5}\n')
        for split in ("train", "validation"):
            play(rig, f"{run}-{split}", 1, run_id=run, split=split, step=0)
    page = new_page()
    page.goto(f"{rig.url}/ui/#/?axis=step")
    lines = page.get_by_role("img", name="Mean reward, by Step").locator("polyline")
    expect(lines).to_have_count(8)
    looks = lines.evaluate_all("lines => lines.map(line => line.style.cssText)")
    assert len(set(looks)) == 8 and len({look.partition(";")[0] for look in looks}) == 4
    for run in runs:
        expect(page.locator(".small-charts")).to_contain_text(f"{run}: 0.5")


def test_a_click_on_a_runs_point_lists_that_run_alone(rig, new_page):
    for run, reward in (("baseline", 0), ("tuned", 1)):
        play(rig, run, reward, run_id=run, group_id=f"{run}-2-1", step=0)
    page = new_page()
    page.goto(f"{rig.url}/ui/#/?axis=step")
    page.get_by_role("img", name="Mean reward, by Step").locator(".dot").first.click(force=True)
    expect(page.locator("tbody td.name")).to_have_text(["baseline", "baseline-2-1"])


def test_a_group_shows_how_it_was_scored_until_its_last_member_moves(rig, new_page):
    play(rig, "a", 1, group_id="g")
    body = {"turn_rewards": [-0.5], "reason": "Too curt.", "metrics": {"politeness": 0.25}}
    rig.http.post("/sessions/a/reward", json=body).raise_for_status()
    page = new_page()
    page.goto(f"{rig.url}/ui/#/group?group_id=g")
    expect(page.locator(".rollout .scoring")).to_contain_text(re.compile("Too curt.*politeness"))
    expect(page.locator(".rollout .earned")).to_have_text(["reward -0.5"])
    rig.http.post("/sessions/a/reward", json={"group_id": "h"}).raise_for_status()
    expect(page.get_by_text("This store has no group")).to_be_visible()
    expect(page.locator(".rollout")).to_have_count(0)


def test_an_admin_gives_corrects_and_takes_back_a_rating(make_rig, new_page):
    rig = make_rig(admin_key="the-admin-key")
    key = rig.open("s1")["api_key"]
    rig.say("Hello.", "Twin.", "Twin.")
    rig.chat([user("Hi."), rig.chat([user("Hi.")], key), user("More.")], key, n=2)
    page = new_page()
    page.goto(f"{rig.url}/ui/#/session?id=s1&row=1")
    page.get_by_role("textbox", name="Admin key").fill("the-admin-key")
    page.keyboard.press("Enter")
    earned = page.locator(".message .earned")

    page.get_by_label("Rate reply 0 as 1").click()
    page.get_by_label("Rate reply 2 as -1").click()
    expect(earned).to_have_text(["rating 1", "rating -1"])
    assert rig.summary()["ratings"] == {"0": 1, "2": -1}
    rig.finish()
    other = page.get_by_label("Another rating for reply 2")
    other.fill("1e30")
    other.press("Enter")
    expect(page.locator(".rate .bad").last).to_contain_text("Not rated. A reward must be within")
    other.fill("0.5")
    other.press("Enter")
    expect(earned).to_have_text(["rating 1", "rating 0.5"])
    page.get_by_label("Take back the rating of reply 0").click()
    expect(earned).to_have_text(["rating 0.5"])
    assert rig.summary()["ratings"] == {"2": 0.5}
    page.keyboard.press("o")
    page.get_by_role("link", name="Mean rating").click()
    expect(page.locator("td.rating")).to_have_text(["0.5"])

    with viewing(rig.store) as url:
        page.goto(f"{url}#/session?id=s1&row=1")
        page.get_by_text("How to rate").last.click()
        expect(page.locator(".rate")).to_have_count(0)
        command = page.locator(".how .call").last.text_content()
    path, body = re.search(r"GATEWAY_URL(\S+).* -d '(.*)'", command).groups()
    rig.http.post(path, content=body).raise_for_status()
    assert rig.summary()["ratings"] == {"2": 1}


def test_another_sites_page_cannot_rate_on_an_open_gateway(rig, new_page):
    rig.say("Hello.")
    reply = rig.client().chat.completions.create(model="any", messages=[user("Hi.")])
    post_form = """action => {
        const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
        const form = make("form", {action, method: "POST", enctype: "text/plain"});
        form.append(make("input", {name: '{"reward": -1, "reason": "', value: '"}'}));
        document.body.append(form);
        form.submit();
    }"""
    page = new_page()
    # Under another name, the gateway's own page has another origin.
    for site, status, ratings in (
        (rig.url.replace("127.0.0.1", "localhost"), 403, {}),
        (rig.url, 200, {"0": -1}),
    ):
        page.goto(f"{site}/healthz")
        with page.expect_navigation() as navigation:
            page.evaluate(post_form, f"{rig.url}/sessions/{reply.id}/reward")
        assert (navigation.value.status, rig.summary()["ratings"]) == (status, ratings)


def test_releases_lead_to_their_conversations_and_every_page_fits_a_narrow_window(rig, new_page):
    rig.engine.version = "v1"
    rig.say("Hello.")
    reply = rig.client().chat.completions.create(model="any", messages=[user("Hi.")])
    rig.http.post(f"/sessions/{reply.id}/reward", json={"reward": 1}).raise_for_status()
    rig.finish()
    play(rig, "rollout", 0.5, run_id="baseline", task_id="task", group_id="g", step=1234)
    rig.open("going")
    rig.stop()
    log_releases(rig.store)
    page = new_page()
    with viewing(rig.store) as url:
        page.goto(f"{url}#/releases")
        states = ["candidate", "rolled back", "refused", "live", "released"]
        expect(page.locator(".release .status")).to_have_text(states)
        live = page.get_by_role("region", name="v1")
        expect(live).to_contain_text("Its held-out reward is 0.620")
        expect(live.locator("td b")).to_have_text(["0.62", "0.41", "0.62", "1"])
        expect(live.locator("thead th").last).to_have_text("Unanswered")
        expect(live.locator("tbody td:last-child")).to_have_text(["5%", "5%", "5%", "\N{EN DASH}"])
        live.get_by_role("link", name="Users: 1 conversation").click()
        expect(page.locator("td.id")).to_have_text(["s1"])

        places = {"": ".figure", "releases": ".release", "group?group_id=g&run_id=baseline": ".rollout"}
        places |= {"session?id=rollout": ".how", "sessions": "td.said", "tasks": "td.asked"}
        places |= {"task?run_id=baseline&task_id=task": ".sides .rollout"}
        for address, part in places.items():
            page.goto(f"{url}#/{address}")
            expect(page.locator(part).last).to_be_visible()
            for width in (1024, 800, 390):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width, address
                assert all(fact.bounding_box()["height"] < 20 for fact in page.locator(".facts dd").all())
                assert all(said.bounding_box()["width"] > 300 for said in page.locator("td.said").all())
        nav, count = (page.locator(part).bounding_box() for part in (".top nav", "#store .status"))
        assert nav["x"] + nav["width"] <= count["x"]


def test_live_on_s3(s3, make_rig, tmp_path, new_page):
    rig = make_rig()
    rig.stop()
    rig.settings |= {"store": s3.new_store(), "journal": tmp_path / "journal"}
    rig.start()
    page = new_page()
    page.goto(f"{rig.url}/ui/#/sessions")
    rig.say("From the journal.")
    rig.chat([user("Go.")])
    page.get_by_role("link", name="s1").click()
    expect(page.locator(".message").last).to_contain_text("From the journal.")
    rig.http.post("/sessions/s1/finish", json={"reward": 1}).raise_for_status()
    rig.http.post("/flush").raise_for_status()
    expect(page.locator("main .status")).to_have_text("completed")

    # With no journal, all of it comes from the bucket.
    with viewing(rig.settings["store"]) as url:
        page.goto(f"{url}#/sessions")
        page.get_by_role("link", name="s1").click()
        expect(page.locator(".message").last).to_contain_text("From the journal.")
