"""Exported chats, loaded by `datasets` and prepared by TRL's own trainer."""

import copy

import pytest
from datasets import load_dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support import conformance
from tests.support.commands import invoke
from tests.support.ratings import rate
from tests.support.rig import WEIGH, Rig, call_text, result, think, tool, user

COUNT = tool("count", basket={"type": "integer"})
# How each template writes the first call, and whether it shows the last reply's reasoning.
TEMPLATES = {
    "qwen2_5": ('{"name": "weigh", "arguments": {"item": "pear"}}', False),
    "qwen3_5_think": ("<function=weigh>\n<parameter=item>\npear\n</parameter>\n</function>", True),
    "llama3_1": ('{"name": "weigh", "parameters": {"item": "pear"}}', False),
    "gptoss": ('functions.weigh<|channel|>commentary json<|message|>{"item": "pear"}', True),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Two chats with different tools. One has reasoning, text and two calls in a reply."""
    rig = Rig(tmp_path_factory.mktemp("store"))
    calls = f"Let me see.\n{call_text(item='pear')}\n{call_text('count', basket=7)}"
    rig.say(
        think("Both are needed.", calls),
        think("Add them up.", "Three pears."),
        call_text("count", basket=8),
        "None.",
    )
    for key, tools in (("s1", [WEIGH, COUNT]), ("s2", [COUNT])):
        reply = rig.chat([user("How much?")], key, tools=tools)
        results = [result(call, f"result of {call['function']['name']}") for call in reply["tool_calls"]]
        rig.chat([user("How much?"), reply, *results], key, tools=tools)
        rig.finish(key, reward=1)
    rig.close()
    return rig.store


@pytest.mark.real
@pytest.mark.parametrize("name", TEMPLATES)
def test_sft_trainer_renders_every_call_once(store, tiny_model, tmp_path, name):
    # Every worker of every tier would otherwise pay for this import.
    from trl import SFTConfig, SFTTrainer

    folder = conformance.save_model(conformance.source_of(name), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    invoke("export", store, tmp_path / "chats.jsonl", "--model", folder)

    chats = load_dataset("json", data_files=str(tmp_path / "chats.jsonl"), split="train", cache_dir=tmp_path)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_model))
    config = SFTConfig(tmp_path, use_cpu=True, bf16=False, max_length=None, report_to="none")
    trainer = SFTTrainer(model, config, train_dataset=chats, processing_class=tokenizer)
    first, second = (tokenizer.decode(chat["input_ids"]) for chat in trainer.train_dataset)

    call, shows_reasoning = TEMPLATES[name]
    conversation = first[first.rindex("How much?") :]
    assert conversation.count(call) == 1 and conversation.count("basket") == 1
    assert "result of weigh" in conversation and "result of count" in conversation
    assert ("Add them up." in conversation) == shows_reasoning
    assert "Three pears." in conversation and "null" not in first + second and "weigh" not in second


@pytest.fixture(scope="module")
def rated_store(tmp_path_factory):
    """Three rollouts of one group, which part at a call and after its result. Their replies are rated too."""
    rig = Rig(tmp_path_factory.mktemp("rated"))
    for key, item, answer, reward in (
        ("s1", "pear", "Three.", 1),
        ("s2", "pear", "Four.", 0),
        ("s3", "plum", "Five.", 0),
    ):
        rig.open(key, group_id="g")
        rig.say(call_text(item=item), answer)
        call = rig.chat([user("How much?")], key, tools=[WEIGH])
        messages = [user("How much?"), call, result(call["tool_calls"][0], "the scales say 3")]
        rate(rig, rig.post({"messages": messages, "tools": [WEIGH]}, key).json()["id"], reward)
        rig.finish(key, reward=reward)
    rig.close()
    return rig.store


def train_one_step(trainer_type, config_type, kind, store, tiny_model, folder):
    """Export, take a step that must change the weights, and return the examples with their IDs decoded."""
    model_folder = conformance.save_model(conformance.source_of("qwen2_5"), folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    invoke("export", store, folder / "out.jsonl", "--format", kind, "--model", model_folder)
    examples = load_dataset("json", data_files=str(folder / "out.jsonl"), split="train", cache_dir=folder)
    model_config = AutoConfig.from_pretrained(tiny_model, vocab_size=len(tokenizer))
    model = AutoModelForCausalLM.from_config(model_config)
    reference = copy.deepcopy(model)
    quiet = {"report_to": "none", "save_strategy": "no"}
    config = config_type(folder, use_cpu=True, bf16=False, max_steps=1, learning_rate=0.01, **quiet)
    trainer = trainer_type(model, reference, args=config, train_dataset=examples, processing_class=tokenizer)
    assert trainer.train().training_loss > 0
    assert not model.lm_head.weight.equal(reference.lm_head.weight)
    return [
        {name: tokenizer.decode(value) if name.endswith("_ids") else value for name, value in example.items()}
        for example in trainer.train_dataset
    ]


@pytest.mark.real
def test_dpo_trainer_learns_only_from_the_policys_replies(rated_store, tiny_model, tmp_path):
    from trl import DPOConfig, DPOTrainer

    calls, answers = train_one_step(DPOTrainer, DPOConfig, "pairs", rated_store, tiny_model, tmp_path)
    assert calls["chosen_ids"] == call_text(item="pear") + "<|im_end|>\n"
    assert calls["rejected_ids"] == call_text(item="plum") + "<|im_end|>\n"
    assert (answers["chosen_ids"], answers["rejected_ids"]) == ("Three.<|im_end|>\n", "Four.<|im_end|>\n")
    assert '"name": "weigh"' in calls["prompt_ids"] and "the scales say 3" in answers["prompt_ids"]


@pytest.mark.real
def test_kto_trainer_learns_only_from_the_rated_replies(rated_store, tiny_model, tmp_path):
    from trl import KTOConfig, KTOTrainer

    thumbs = train_one_step(KTOTrainer, KTOConfig, "thumbs", rated_store, tiny_model, tmp_path)
    labels = {thumb["completion_ids"].removesuffix("<|im_end|>\n"): thumb["label"] for thumb in thumbs}
    assert labels == {"Three.": True, "Four.": False, "Five.": False}
    assert all("the scales say 3" in thumb["prompt_ids"] for thumb in thumbs)


@pytest.mark.real
def test_pairs_are_shaped_for_their_own_model_and_keep_its_variables(make_rig, tiny_model, tmp_path):
    from trl import DPOConfig, DPOTrainer

    folder = conformance.save_model(conformance.source_of("qwen3"), tmp_path / "model")
    rig = make_rig(model=str(folder), template=None)
    for group, variables in (("plain", {}), ("quick", {"enable_thinking": False})):
        for reward, item in enumerate(("plum", "pear")):
            key = rig.open(f"{group}-{item}", group_id=group)["api_key"]
            rig.say(call_text(item=item))
            rig.chat([user("How much?")], key, tools=[WEIGH], extra_body={"chat_template_kwargs": variables})
            rig.finish(key, reward=reward)
    invoke("export", rig.store, tmp_path / "out.jsonl", "--format", "pairs")
    pairs = load_dataset("json", data_files=str(tmp_path / "out.jsonl"), split="train", cache_dir=tmp_path)
    assert pairs[0]["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"item": "pear"}
    assert list(pairs["chat_template_kwargs"]) == [{}, {"enable_thinking": False}]
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_model))
    config = DPOConfig(tmp_path, use_cpu=True, bf16=False, max_length=None, report_to="none")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = DPOTrainer(
        model, copy.deepcopy(model), args=config, train_dataset=pairs, processing_class=tokenizer
    )
    assert tokenizer.decode(trainer.train_dataset[1]["prompt_ids"]).endswith("<think>\n\n</think>\n\n")
