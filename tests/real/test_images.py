"""Images on SmolVLM, and on a real SGLang server."""

import pytest
from PIL import Image
from transformers import AutoProcessor

import rolltap
from tests.real.conftest import sglang_server
from tests.support import models
from tests.support.vision import SMOLVLM, converse, file_of, noise, parts, qwen_gap, vision_model

pytestmark = pytest.mark.slow

# A strip makes few tiles.
RED = Image.new("RGB", (400, 60), "red")
QUESTIONS = [parts(file_of(RED), "What colour is this?"), "Name a fruit of that colour."]


def smolvlm_gap(row):
    processor, model = AutoProcessor.from_pretrained(SMOLVLM), vision_model(SMOLVLM)
    question = [{"type": "image", "image": RED}, QUESTIONS[0][1]]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    tensors = processor.apply_chat_template([{"role": "user", "content": question}], **options)
    first = row["turns"][0]
    assert row["token_ids"][: first["start"]] == tensors["input_ids"][0].tolist()
    assert "red" in processor.decode(row["token_ids"][first["start"] : first["end"]]).lower()
    pixels = {name: tensors[name] for name in ("pixel_values", "pixel_attention_mask")}
    return models.forward_gap(lambda ids: model(input_ids=ids, **pixels), row)


def test_two_turns_on_smolvlm_match_a_forward_pass(tmp_path):
    with rolltap.Gateway(SMOLVLM, store=tmp_path) as gateway:
        row = converse(gateway, "s", QUESTIONS, temperature=0, max_tokens=12)
    assert smolvlm_gap(row) < 1e-3


def test_sglang_keeps_the_sampled_ids_around_images(tiny_qwen, tmp_path):
    files = [noise(1), noise(2, 160, 96)]
    questions = [parts(files[0], "What?"), "Why?", parts("And", files[1])]
    with (
        sglang_server(tmp_path, "--model-path", tiny_qwen, "--mm-attention-backend", "sdpa") as url,
        rolltap.Gateway(tiny_qwen, engine=url, store=tmp_path) as gateway,
    ):
        # Seeds need a compiled kernel.
        rows = [
            converse(gateway, f"s{stream}", questions, stream=stream, seed=None, temperature=0)
            for stream in (False, True)
        ]
    assert max(qwen_gap(tiny_qwen, row, files) for row in rows) < 1e-3
