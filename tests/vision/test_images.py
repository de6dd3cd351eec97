"""Images through the gateway, against the scripted engine."""

import asyncio
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openai
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rolltap
from rolltap.vision import image_files, requests
from tests.support import models
from tests.support.commands import invoke
from tests.support.rig import WEIGH, ask, call_text, result, system, user
from tests.support.scripted import Say
from tests.support.vision import (
    PAD,
    SMOLVLM,
    at_url,
    expand_as_qwen,
    file_of,
    noise,
    opened,
    parts,
    url_of,
)

SMALL, WIDE, OTHER = noise(1), noise(2, 96, 64), noise(3)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def shown(count):
    return f"<|vision_start|>{PAD * count}<|vision_end|>"


@pytest.fixture
def make_seeing(make_rig, tiny_qwen):
    def make(template=None, **settings):
        rig = make_rig(template, tiny_qwen, **settings)
        rig.engine.expand = expand_as_qwen(rig.tokenizer)
        return rig

    return make


@pytest.fixture
def seeing(make_seeing):
    return make_seeing()


def look_then_weigh(rig, **options):
    rig.say(call_text(item="the lantern"), "It weighs a stone.")
    messages = [user(parts("Look: ", SMALL, "how heavy?"))]
    messages.append(reply := rig.chat(messages, tools=[WEIGH], **options))
    messages.append(result(reply["tool_calls"][0], parts("the scale", WIDE, SMALL)))
    return [*messages, rig.chat(messages, tools=[WEIGH], **options)]


@pytest.mark.parametrize("history", ["append", "template"])
def test_images_in_a_question_and_a_tool_result_make_one_exact_row(make_seeing, history, stream):
    rig = make_seeing(history=history)
    look_then_weigh(rig, stream=stream)
    [row] = rig.finish()
    assert f"Look: {shown(4)}how heavy?" in rig.prompt()
    assert f"<tool_response>\nthe scale{shown(6)}{shown(4)}\n</tool_response>" in rig.prompt()
    assert [
        (span["digest"], rig.text(row["token_ids"][span["start"] : span["end"]])) for span in row["images"]
    ] == [
        (digest(SMALL), PAD * 4),
        (digest(WIDE), PAD * 6),
        (digest(SMALL), PAD * 4),
    ]
    assert rig.ledger[-1].request["image_data"] == [url_of(SMALL), url_of(WIDE), url_of(SMALL)]
    assert json.loads(row["processor"])["image_processor"]["patch_size"] == 16
    assert json.loads(row["messages"])[0]["content"][1] == {"type": "image", "digest": digest(SMALL)}


def test_an_image_is_stored_once_and_outlives_a_restart(seeing):
    messages = look_then_weigh(seeing)
    files = {path.name: path.read_bytes() for path in (seeing.store / "images").iterdir()}
    assert files == {digest(SMALL): SMALL, digest(WIDE): WIDE}
    journal = b"".join(path.read_bytes() for path in seeing.store.glob("journal/**/*") if path.is_file())
    assert digest(SMALL).encode() in journal
    assert SMALL[100:140] not in journal
    assert url_of(SMALL)[100:140].encode() not in journal
    seeing.stop()
    seeing.start()
    seeing.say("Sure.")
    seeing.chat([*messages, user("Sure?")], tools=[WEIGH])
    [row] = seeing.finish()
    assert (len(row["turns"]), len(row["images"])) == (3, 3)


def test_matching_goes_by_an_images_bytes_and_place(seeing):
    seeing.say("A.", "B.", "C.", "D.")
    reply = seeing.chat([user(parts(SMALL, "What?"))])
    respelled = at_url(url_of(SMALL).replace("image/png", "image/jpeg").rstrip("="))
    for first in (parts(respelled, "What?"), parts(OTHER, "What?"), parts("What?", SMALL)):
        seeing.chat([user(first), reply, user("And?")])
    rows = seeing.finish()
    assert [(len(row["turns"]), row["images"][0]["digest"]) for row in rows] == [
        (2, digest(SMALL)),
        (1, digest(OTHER)),
        (1, digest(SMALL)),
    ]


def test_text_that_spells_a_placeholder_stays_text(seeing):
    seeing.say("A.", "B.")
    messages = [user(f"What is {shown(1)} or @@rolltap.image; for?")]
    seeing.chat([*messages, seeing.chat(messages), user(parts(PAD, SMALL, "<|image_", "pad|>"))])
    [row] = seeing.finish()
    assert row["token_ids"].count(seeing.tokenizer.convert_tokens_to_ids(PAD)) == 4
    assert messages[0]["content"] in seeing.prompt()


def test_a_template_with_no_images_in_tool_results_shows_them_right_after(make_seeing, tmp_path):
    source = models.trl_template("qwen3_vl").read_text()
    head, _, tail = source.rpartition(shown(1))
    assert "tool_response" in tail
    (tmp_path / "blind.jinja").write_text(head + tail)
    rig = make_seeing(tmp_path / "blind.jinja")
    look_then_weigh(rig)
    assert (
        f"the scale\n</tool_response><|im_end|>\n<|im_start|>user\n{shown(6)}{shown(4)}<|im_end|>"
        in rig.prompt()
    )
    assert len(rig.finish()[0]["images"]) == 3


def test_numbered_images_keep_counting_across_turns(seeing):
    look_then_weigh(seeing, extra_body={"chat_template_kwargs": {"add_vision_id": True}})
    assert f"Picture 2: {shown(6)}Picture 3: " in seeing.prompt()


def test_an_abort_resumes_with_the_images(seeing):
    seeing.say(Say("one two three four", abort_after=2, next_version="8"))
    assert seeing.chat([user(parts(WIDE))])["content"] == "one two three four"
    assert [len(entry.request["image_data"]) for entry in seeing.ledger] == [1, 1]
    seeing.finish()


def test_usage_and_overflow_count_an_images_tokens(make_seeing):
    rig = make_seeing(max_context=40)
    rig.say("A.")
    assert rig.post({"messages": [user(parts(WIDE))]}).json()["usage"]["prompt_tokens"] == len(
        rig.ledger[0].prompt
    )
    refused = rig.post({"messages": [user(parts(noise(4, 256, 256)))]})
    assert refused.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda ids: ids[1:], "same model and processor settings"),
        (lambda ids: [5, *ids[1:]], "changed the prompt"),
    ],
)
def test_an_engine_that_reads_another_prompt_is_not_recorded(seeing, stream, change, reason):
    honest = seeing.engine.expand
    seeing.engine.expand = lambda ids, urls: change(honest(ids, urls))
    seeing.say("A.")
    with pytest.raises(openai.APIError, match=reason):
        seeing.chat([user(parts(SMALL))], stream=stream)
    assert seeing.summary()["turns"] == 0


def test_a_sampled_placeholder_never_shares_a_row_with_images(seeing):
    seeing.say(f"see {PAD}", f"see {PAD}")
    with pytest.raises(openai.APIStatusError, match="sampled its image placeholder"):
        seeing.chat([user(parts(SMALL))])
    with pytest.raises(openai.BadRequestError, match="no image behind it"):
        seeing.chat([user("Hi"), seeing.chat([user("Hi")]), user(parts(SMALL))])


@pytest.mark.real
def test_tiles_go_to_sglang_as_text_and_must_come_back_as_the_same_ids(make_rig):
    from transformers import AutoProcessor

    rig, processor = make_rig(None, SMOLVLM), AutoProcessor.from_pretrained(SMOLVLM)
    strip = noise(5, 400, 60)
    rig.engine.expand = lambda ids, urls: processor(text=rig.text(ids), images=list(map(opened, urls)))[
        "input_ids"
    ][0]
    rig.say(
        Say(rig.tokenizer.encode(" Noise.")),
        Say([rig.tokenizer.convert_tokens_to_ids(c) for c in "the"]),
        "C.",
    )
    messages = [user(parts(strip, "What?"))]
    for question in ("Sure?", "Why?"):
        messages += [rig.chat(messages), user(question)]
    assert rig.ledger[0].request["text"] == "<|im_start|>User:<image>What?<end_of_utterance>\nAssistant:"
    with pytest.raises(openai.APIStatusError, match="was not recorded"):
        rig.chat(messages)
    [row] = rig.finish(untrained=[2])
    assert len(row["turns"]) == 2


def test_what_cannot_take_images_refuses_them(make_rig, make_seeing, tiny_qwen, tmp_path):
    def refusal(rig):
        error = rig.post({"messages": [user(parts(SMALL))]}).json()["error"]
        assert (error["code"], error["param"], rig.ledger) == ("unsupported_parameter", "image", [])
        return error["message"]

    assert "takes text only" in refusal(make_rig(None, models.SMOLLM2))
    assert not (tmp_path / "store/images").exists()
    assert "cannot give images to SGLang" in refusal(make_rig(None, tiny_qwen))
    assert "cannot give images to vLLM" in refusal(make_seeing(engine_type="vllm", max_context=99))
    assert f"does not write {PAD}" in refusal(make_seeing("qwen2_5"))


def test_bad_images_are_refused_with_the_reason(seeing):
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    cases = {
        "not valid base64": user(parts(at_url("data:image/png;base64,@@"))),
        "not a PNG, JPEG": user(parts(b"<svg/>")),
        "damaged": user(parts(SMALL[:200])),
        "animated": user(parts(file_of(frames[0], "GIF", save_all=True, append_images=frames[1:]))),
        "50,000,000 pixels": user(parts(file_of(Image.new("1", (8000, 8000))))),
        "processor refused": user(parts(noise(1, 900, 2))),
        "not a data, http": user(parts(at_url("file:///a.png"))),
        "--fetch-images": user(parts(at_url(f"{seeing.url}/a.png"))),
        "role system": system(parts(SMALL)),
    }
    for reason, message in cases.items():
        response = seeing.post({"messages": [message, user("?")]})
        assert (response.status_code, reason in response.json()["error"]["message"]) == (400, True), (
            response.text
        )
    assert not seeing.ledger


def test_stored_pixels_are_upright_and_opaque():
    def pixels(image, *arguments, **options):
        stored = opened(image_files.plain(file_of(image, *arguments, **options)))
        assert (stored.format, stored.mode, len(stored.getexif())) == ("PNG", "RGB", 0)
        return np.array(stored)

    assert pixels(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).min() == 255
    assert pixels(Image.new("I;16", (2, 2), 257 * 100)).max() == 100
    assert pixels(Image.new("RGB", (2, 2), "red"), "WEBP", lossless=True)[0, 0].tolist() == [255, 0, 0]
    turned = Image.Exif()
    turned[0x0112] = 6
    assert pixels(Image.new("RGB", (4, 2)), "JPEG", exif=turned).shape == (4, 2, 3)
    assert image_files.plain(photo := file_of(Image.new("RGB", (4, 2)), "JPEG")) == photo


@pytest.fixture
def site():
    done = threading.Event()

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/slow":
                done.wait(60)
                return
            self.send_response(404 if self.path == "/none" else 200)
            self.end_headers()
            self.wfile.write(WIDE if self.path == "/wide" else SMALL)

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        done.set()
        server.shutdown()


def test_urls_are_fetched_within_bounds_once_allowed(make_seeing, site, monkeypatch):
    rig = make_seeing(fetch_images=True)
    rig.say("A.", "B.")
    reply = rig.chat([user(parts(at_url(f"{site}/small")))])
    rig.chat([user(parts(SMALL)), reply, user("And?")])
    assert [len(row["turns"]) for row in rig.finish()] == [2]
    monkeypatch.setattr(requests, "FETCH_BYTES", len(SMALL))
    for path, reason in {"none": "answered 404", "wide": "larger than", "slow": "not fetched within"}.items():
        monkeypatch.setattr(requests, "FETCH_SECONDS", 0.05 if path == "slow" else 30)
        with pytest.raises(openai.BadRequestError, match=reason):
            ask(rig.client("s2"), [user(parts(at_url(f"{site}/{path}")))])


def test_trainers_fetch_an_image_with_the_admin_key(make_seeing):
    rig = make_seeing(admin_key="secret")
    rig.say("A.")
    key = rig.open()["api_key"]
    rig.chat([user(parts(SMALL))], key)

    async def fetch(name, admin_key):
        async with rolltap.GatewayClient(rig.url, admin_key=admin_key) as client:
            return await client.image(name)

    assert asyncio.run(fetch(digest(SMALL), "secret")) == SMALL
    for name, asking, status in [
        (digest(SMALL), key, 401),
        (digest(WIDE), "secret", 404),
        ("x", "secret", 404),
    ]:
        with pytest.raises(rolltap.RolltapError) as caught:
            asyncio.run(fetch(name, asking))
        assert caught.value.status == status


def test_exports_carry_the_images(seeing, tmp_path):
    messages = look_then_weigh(seeing)
    seeing.finish(reward=1)
    seeing.say("Hello.")
    seeing.chat([user("Hi")], "s2")
    seeing.finish("s2", reward=1)
    invoke("export", seeing.store, tmp_path / "chats.jsonl")
    chat = json.loads((tmp_path / "chats.jsonl").read_text().splitlines()[0])
    assert [chat["messages"][at]["content"] for at in (0, 2)] == [messages[at]["content"] for at in (0, 2)]
    invoke("export", seeing.store, tmp_path / "rows.parquet")
    assert pq.read_table(tmp_path / "rows.parquet")["image_files"].to_pylist() == [[SMALL, WIDE, SMALL], None]


def test_the_messages_and_responses_apis_take_and_count_images(seeing):
    seeing.say("A.", "B.", "C.")
    source = {"type": "base64", "media_type": "image/png", "data": url_of(WIDE).partition(",")[2]}
    body = {"model": "any", "messages": [user([{"type": "image", "source": source}])]}
    counted = seeing.http.post("/sessions/s1/v1/messages/count_tokens", json=body).json()
    seeing.http.post("/sessions/s1/v1/messages", json=body | {"max_tokens": 9}).raise_for_status()
    assert counted["input_tokens"] == len(seeing.ledger[0].prompt)
    assert shown(6) in seeing.prompt()

    responses = seeing.client("s2").responses
    first = responses.create(model="any", input=[user([{"type": "input_image", "image_url": url_of(SMALL)}])])
    responses.create(model="any", input="And?", previous_response_id=first.id)
    [row] = seeing.finish("s2")
    assert (len(row["turns"]), seeing.ledger[-1].request["image_data"]) == (2, [url_of(SMALL)])
