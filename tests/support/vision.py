"""Small images, and tiny random vision models with real processors."""

import base64
import json
from functools import cache
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
from PIL import Image
from transformers import AutoTokenizer

from tests.support import models

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
PAD = "<|image_pad|>"


def file_of(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def noise(seed, width=64, height=64):
    return file_of(
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
    )


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def opened(url_or_data):
    data = base64.b64decode(url_or_data.partition(",")[2]) if isinstance(url_or_data, str) else url_or_data
    return Image.open(BytesIO(data))


def parts(*items):
    """Bytes are images, strings are texts, and a dict is a part already."""
    return [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else item
        if isinstance(item, dict)
        else at_url(url_of(item))
        for item in items
    ]


def at_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def make_qwen(folder, *, hybrid=False):
    """A random Qwen3-VL, or with `hybrid` a Qwen3.5, with SmolLM2's tokenizer. A token is 32 by 32 pixels."""
    import torch
    import transformers

    tokenizer = AutoTokenizer.from_pretrained(models.SMOLLM2)
    tokenizer.add_special_tokens({"extra_special_tokens": QWEN_TOKENS})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    tokenizer.chat_template = models.trl_template("qwen3_vl").read_text()
    tokenizer.save_pretrained(folder)
    settings = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 16,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256},
    }
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))

    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": 2}
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "rope_parameters": rope}
    eyes = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    eyes |= {"patch_size": 16, "num_position_embeddings": 16, "initializer_range": 0.3}
    if hybrid:
        rope["partial_rotary_factor"] = 1.0
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    else:
        eyes["deepstack_visual_indexes"] = [0]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
    kind = transformers.Qwen3_5Config if hybrid else transformers.Qwen3VLConfig
    torch.manual_seed(0)
    config = kind(text_config=text, vision_config=eyes, tie_word_embeddings=True, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def expand_as_qwen(tokenizer):
    """For the scripted engine: what SGLang does with one placeholder an image, for sides of whole tokens."""
    pad = tokenizer.convert_tokens_to_ids(PAD)

    def expand(ids, urls):
        assert ids.count(pad) == len(urls)
        counts = iter(image.width * image.height // 32**2 for image in map(opened, urls))
        return [token for one in ids for token in [one] * (next(counts) if one == pad else 1)]

    return expand


@cache
def vision_model(name):
    import torch
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()


def qwen_gap(name, row, files):
    """`forward_gap`, with tensors from transformers' image processor alone."""
    from transformers import Qwen2VLImageProcessorPil

    model = vision_model(name)
    tensors = Qwen2VLImageProcessorPil.from_pretrained(name)(list(map(opened, files)), return_tensors="pt")
    return models.forward_gap(
        lambda ids: model(
            input_ids=ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **tensors
        ),
        row,
    )


def converse(gateway, name, questions, **options):
    """One seeded conversation, and its one row."""
    messages, options = [], {"max_tokens": 5, "seed": 1} | options
    with httpx.Client(base_url=f"{gateway.url}/sessions/{name}", timeout=600) as http:
        for question in questions:
            messages.append({"role": "user", "content": question})
            reply = http.post("/v1/chat/completions", json={"messages": messages} | options)
            assert reply.is_success, reply.text
            if options.get("stream"):
                events = [
                    json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")
                ]
                text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
            else:
                text = reply.json()["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": text})
        [row] = pa.ipc.open_stream(http.get("/rows").content).read_all().to_pylist()
    assert len(row["turns"]) == len(questions)
    return row
