"""A scripted engine on SGLang's wire. It keeps a ledger of what it was asked and what it sampled."""

import asyncio
import base64
import itertools
import json
import random
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from aiohttp import web

# The routing key of the gateway's own one-token requests. They are answered, and are in no ledger.
PROBE = "rolltap-probe"
_DROPPED_BY_ROUTER = (
    "logit_bias",
    "structural_tag",
    "stream_interval",
    "return_routed_experts",
    "routed_experts_start_len",
    "return_prompt_token_ids",
)


@dataclass
class Say:
    """One scripted reply."""

    text: str | list[int]
    # The token that ends it. By default the tokenizer's EOS.
    end: str | None = None
    # After this many tokens, wait for `release` (or an abort).
    hold_after: int | None = None
    release: threading.Event = field(default_factory=threading.Event)
    # After this many tokens, abort and move to this weight version. The rest follows if asked for.
    abort_after: int | None = None
    next_version: str | None = None
    # After this many tokens, move to `next_version` without aborting.
    switch_after: int | None = None
    # The abort finds it back in the queue, after it was retracted.
    retracted: bool = False
    # Tokens that a speculative step leaves after the one that ends the turn.
    overrun: tuple[int, ...] = ()
    # Edits each output before it is sent, or raises an HTTP error.
    tamper: Callable[[dict], None] | None = None


@dataclass
class Entry:
    request: dict
    headers: dict
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    finish: dict | None = None
    # What it sent after the end of the turn. That is no part of the sample.
    overrun: tuple[int, ...] = ()

    @property
    def prompt(self):
        return self.request["input_ids"]

    @property
    def params(self):
        return self.request["sampling_params"]


@dataclass
class Setup:
    """How the server was started, and what stands in front of it."""

    # Before 1.0, replies have no version spans, and `/server_info` no `max_req_len`.
    release: str = "1.0.1"
    key: str | None = None
    admin_key: str | None = None
    # Its --model-path, which it reports only if it is given, and its --served-model-name.
    model_path: str | None = None
    name: str = "base"
    model_type: str | None = None
    adapters: tuple[str, ...] = ()
    adapter_paths: dict = field(default_factory=dict)
    # As a server that runs as another user: it cannot read a folder that it is told to load.
    cannot_read: bool = False
    # Slots that EAGLE keeps back from the window.
    draft_slots: int = 0
    # As sglang-router 0.3.2: no `/server_info`, and some fields never reach the server.
    router: bool = False
    # As 0.5.8, which takes `routed_experts_start_len` and ignores it.
    ignores_routing_offset: bool = False
    # Further fields of `/server_info`, such as `dp_size`.
    flags: dict = field(default_factory=dict)


class ScriptedEngine:
    # With None, all tokens are as likely, so a trial shows nothing.
    logprob_mode = "temperature"
    trials = 0

    def __init__(self, tokenizer, *, window=100_000, incremental=False, info_routes=True, port=0, **setup):
        self.tokenizer = tokenizer
        self.setup = Setup(**setup)
        # Answers for the next requests, as (status, error code), before any is sampled.
        self.refusals = deque()
        self.refused = 0
        self.crashed = False
        # As a vision server: takes the prompt's IDs and its `image_data`, and returns the IDs that it reads.
        self.expand = None
        self.window = window
        self.incremental = incremental
        self.info_routes = info_routes
        self.version = "default"
        # The folder of its last update from disk.
        self.weights = None
        self.script = deque()
        self.ledger = []
        self.aborted = set()
        self.paused = False
        # It takes requests, the gateway's probes among them, and answers none.
        self.stalled = False
        self.random = random.Random(0)
        self._added = set(tokenizer.added_tokens_decoder)
        self._remainders = {}
        self._serial = itertools.count(1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = asyncio.run_coroutine_threadsafe(self._start(port), self._loop).result()
        self.url = f"http://127.0.0.1:{self.port}"

    def say(self, *replies):
        says = [reply if isinstance(reply, Say) else Say(reply) for reply in replies]
        self.script.extend(says)
        return says[-1] if says else None

    def reset(self):
        """The same script now gives the same logprobs and versions again."""
        self.version = "default"
        self.ledger.clear()
        self._remainders.clear()
        self._serial = itertools.count(1)

    def close(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def odd_ids(self, text):
        """IDs that spell the text, with words cut where the tokenizer would not cut them."""
        backend, ids = self.tokenizer.backend_tokenizer, []
        for token_id in self.tokenizer.encode(text, add_special_tokens=False):
            token = backend.id_to_token(token_id)
            cut = self.random.randrange(len(token))
            halves = [backend.token_to_id(token[:cut]), backend.token_to_id(token[cut:])]
            ids += [token_id] if token_id in self._added or None in halves else halves
        return ids

    async def _start(self, port):
        app = web.Application(client_max_size=1 << 30, middlewares=[self._authorize])
        app.add_routes(self._routes())
        self._runner = web.AppRunner(app, shutdown_timeout=0.05, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, backlog=4096).start()
        return self._runner.addresses[0][1]

    def _routes(self):
        routes = [
            web.post("/generate", self._generate),
            web.post("/abort_request", self._abort),
            web.get("/get_model_info", self._model_info),
            web.get("/v1/models", self._models),
            web.get("/workers", self._workers),
        ]
        direct = [web.get("/server_info", self._info), web.get("/model_info", self._model_info)]
        direct += [web.post(f"/{verb}_lora_adapter", self._change_adapters) for verb in ("load", "unload")]
        direct += [web.post(f"/{verb}_generation", self._acknowledge) for verb in ("pause", "continue")]
        direct.append(web.post("/update_weights_from_disk", self._update_weights))
        return routes if self.setup.router else routes + direct

    @web.middleware
    async def _authorize(self, request, handler):
        key = self.setup.key
        if request.path in ("/abort_request", "/load_lora_adapter", "/unload_lora_adapter"):
            if not self.setup.admin_key and "lora" in request.path:
                return web.json_response({"error": "Forbidden"}, status=403)
            key = self.setup.admin_key or key
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    @property
    def _old(self):
        return self.setup.release.startswith("0.")

    @property
    def _max_prompt(self):
        return self.window - 7 if self._old else self.window - 6 - self.setup.draft_slots

    async def _info(self, request):
        if not self.info_routes:
            raise web.HTTPNotFound
        info = {"context_length": self.window, "version": self.setup.release}
        started = {"model_path": self.setup.model_path, "served_model_name": self.setup.name}
        info |= self._identity() if self._old else started | {"weight_version": "default"}
        if self._old:
            info["max_req_input_len"] = self._max_prompt + 1
        else:
            info |= {"max_req_len": self.window, "max_req_input_len": self._max_prompt}
        if self.setup.draft_slots:
            info["speculative_algorithm"] = "EAGLE"
        return web.json_response(info | self.setup.flags)

    def _identity(self):
        return {
            "model_path": self.weights or self.setup.model_path,
            "served_model_name": self.weights or self.setup.name,
            "weight_version": self.version,
        }

    async def _model_info(self, request):
        about = {"tokenizer_path": self.setup.model_path, "model_type": self.setup.model_type}
        about["has_image_understanding"] = self.expand is not None
        return web.json_response(about | self._identity())

    def _adapter_cards(self):
        return [
            {"id": name, "root": self.setup.adapter_paths.get(name), "parent": self.setup.name}
            for name in self.setup.adapters
        ]

    async def _models(self, request):
        if self.setup.router:
            return web.json_response({"data": [{"id": self.setup.name}]})
        name = self._identity()["served_model_name"]
        return web.json_response({"data": [{"id": name, "root": name}, *self._adapter_cards()]})

    async def _change_adapters(self, request):
        body = await request.json()
        name = body["lora_name"]
        if "unload" in request.path:
            self.setup.adapters = tuple(other for other in self.setup.adapters if other != name)
        elif name in self.setup.adapters or self.setup.cannot_read:
            return web.json_response({"success": False, "error_message": "Failed to load"}, status=400)
        else:
            self.setup.adapters += (name,)
            self.setup.adapter_paths[name] = body["lora_path"]
        return web.json_response({"success": True})

    async def _acknowledge(self, request):
        return web.json_response({"success": True})

    async def _update_weights(self, request):
        body = await request.json()
        if self.setup.cannot_read:
            return web.json_response({"success": False, "message": "Failed to get weights"}, status=400)
        self.weights, self.version = body["model_path"], body["weight_version"]
        return web.json_response({"success": True})

    async def _workers(self, request):
        """A router's route."""
        return web.json_response({"workers": []})

    async def _abort(self, request):
        self.aborted.add((await request.json())["rid"])
        return web.Response()

    async def _generate(self, request):
        body = await request.json()
        if self.setup.router:
            if body["sampling_params"].get("sampling_seed", 0) < 0:
                return web.Response(status=422, text="invalid value: expected u64")
            for name in _DROPPED_BY_ROUTER:
                body.pop(name, None)
                body["sampling_params"].pop(name, None)
        if self.refusals and request.headers.get("X-SMG-Routing-Key") != PROBE:
            status, code = self.refusals.popleft()
            return web.json_response({"error": {"message": "Not now", "code": code}}, status=status)
        outputs = self._outputs(body, dict(request.headers))
        if not body.get("stream"):
            output = [output async for output in outputs][-1]
            return web.json_response(output, status=400 if "error" in output else 200)
        first = await anext(outputs)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await self._write(response, json.dumps(first))
        async for output in outputs:
            await self._write(response, json.dumps(output))
        await self._write(response, "[DONE]")
        return response

    async def _write(self, response, data):
        # Only /abort_request stops a generation here, so that tests see whether it was sent.
        try:
            await response.write(f"data: {data}\n\n".encode())
        except ConnectionError:
            return

    async def _outputs(self, body, headers):
        if body.get("image_data"):
            ids = body["input_ids"] or self.tokenizer.encode(body["text"])
            body = body | {"sent_ids": body["input_ids"], "input_ids": self.expand(ids, body["image_data"])}
        prompt, params = body["input_ids"], body["sampling_params"]
        if reason := self._objection(body):
            self.refused += headers.get("X-SMG-Routing-Key") != PROBE
            yield {"error": {"message": reason, "code": 400}}
            return
        while self.stalled and body["rid"] not in self.aborted:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        entry = Entry(body, headers)
        if headers.get("X-SMG-Routing-Key") == PROBE:
            say = Say([int(next(iter(params.get("logit_bias") or [500])))])
            if body.get("top_logprobs_num"):
                yield self._trial(entry)
                return
        else:
            self.ledger.append(entry)
            while self.paused and body["rid"] not in self.aborted:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            say = self._remainders.pop(tuple(prompt), None) or self._next_say(entry)
        end = self.tokenizer.convert_tokens_to_ids(say.end or self.tokenizer.eos_token)
        ids = [*(self.odd_ids(say.text) if isinstance(say.text, str) else say.text), end]
        sent = 0
        while entry.finish is None:
            count = len(entry.ids)
            while count == say.hold_after and not say.release.is_set() and body["rid"] not in self.aborted:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            stamp = self.version
            if count in (say.abort_after, say.switch_after):
                self.version = say.next_version or self.version
            if count == say.abort_after and not params.get("json_schema"):
                rest = replace(say, text=ids[count:-1], abort_after=None, hold_after=None)
                self._remainders[tuple(prompt + entry.ids)] = rest
            if count == say.abort_after or body["rid"] in self.aborted:
                entry.finish = {"type": "abort", "message": "Aborted", "status_code": None}
            else:
                self._sample(entry, ids[count])
                if entry.finish and entry.finish["type"] == "stop" and count + 1 < len(ids):
                    self._remainders[tuple(prompt + entry.ids)] = Say(ids[count + 1 : -1], say.end)
            interval = params.get("stream_interval") or 1
            # Outputs that wait for the socket are merged.
            due = len(entry.ids) - sent >= interval and (interval > 1 or self.random.random() < 0.6)
            due = due or len(entry.ids) in (1, say.hold_after)
            if entry.finish or (body.get("stream") and due):
                if entry.finish and entry.finish["type"] == "stop" and say.overrun:
                    entry.overrun, entry.finish = say.overrun, {"type": "length"}
                output = self._output(entry, sent if self.incremental else 0)
                if count == say.abort_after:
                    output = self._retracted(entry) if say.retracted else output
                    # The abort comes before the update.
                    output["meta_info"]["weight_version"] = stamp
                sent = len(entry.ids)
                if say.tamper:
                    say.tamper(output)
                yield output

    def _trial(self, entry):
        """The answer to a trial of the logprobs' meaning. It leaves the script and its numbers alone."""
        params, mode = entry.params, self.logprob_mode
        logits = (
            -np.log1p(np.arange(1000.0)) * 3 * bool(mode) / (1 if mode == "raw" else params["temperature"])
        )
        if mode == "processed" and params["top_k"] > 0:
            logits = logits[: params["top_k"]]
        top = [[value, 100 + rank, None] for rank, value in enumerate(logits - np.log(np.exp(logits).sum()))]
        self.trials += 1
        entry.ids, entry.logprobs, entry.versions = [100], [top[0][0]], [self.version]
        entry.finish = {"type": "length", "length": 1}
        output = self._output(entry, 0)
        output["meta_info"]["output_top_logprobs"] = [top[: entry.request["top_logprobs_num"]]]
        return output

    def _next_say(self, entry):
        return Say("") if entry.request["rid"] in self.aborted and not self.script else self.script.popleft()

    def _objection(self, body):
        """Why SGLang would refuse a request, in its words."""
        length, params = len(body["input_ids"]), body["sampling_params"]
        counted, total = length + self.setup.draft_slots, params["max_new_tokens"]
        if counted + total > self.window:
            return (
                f"Requested token count exceeds the model's maximum context length of {self.window} tokens. "
                f"You requested a total of {counted + total} tokens: {counted} tokens from the input "
                f"messages and {total} tokens for the completion."
            )
        if length > self._max_prompt:
            limit = self._max_prompt + self._old
            return f"Input length ({length} tokens) exceeds the maximum allowed length ({limit} tokens)."
        if body.get("lora_path") not in (None, *self.setup.adapters):
            return f"Got LoRA adapter that has never been loaded: {body['lora_path']}"
        if params.get("stop") and self.setup.flags.get("skip_tokenizer_init"):
            self.crashed = True
            return "'NoneType' object has no attribute 'decode'"
        return None

    def _retracted(self, entry):
        output = self._output(entry, 0)
        del output["meta_info"]["prompt_tokens"]
        output["meta_info"].pop("routed_experts", None)
        if entry.request.get("stream") and (self._old or self.incremental):
            output["output_ids"] = entry.ids[-1:]
        return output

    def _sample(self, entry, token_id):
        entry.ids.append(token_id)
        # Each logprob is unique and exact in float32, so it names the sample that it belongs to.
        entry.logprobs.append(-next(self._serial) / 4096)
        entry.versions.append(self.version)
        stops = entry.params.get("stop") or []
        text = self.tokenizer.decode(entry.ids) if stops else ""
        if token_id in (self.tokenizer.eos_token_id, *entry.params.get("stop_token_ids", ())):
            entry.finish = {"type": "stop", "matched": token_id}
        elif matched := [stop for stop in stops if stop in text]:
            entry.finish = {"type": "stop", "matched": matched[0]}
        elif len(entry.ids) == entry.params["max_new_tokens"]:
            entry.finish = {"type": "length", "length": len(entry.ids)}

    def _output(self, entry, start):
        ids = [*entry.ids, *entry.overrun]
        values = entry.logprobs + [-0.5] * len(entry.overrun)
        logprobs = [[value, token_id, None] for value, token_id in zip(values, ids, strict=True)]
        meta = {
            "finish_reason": entry.finish,
            "prompt_tokens": len(entry.prompt),
            "completion_tokens": len(ids),
            "weight_version": self.version,
            "output_token_logprobs": logprobs[start:],
        }
        if count := entry.request.get("top_logprobs_num"):
            others = [[-99.0 - rank, 100 + rank, None] for rank in range(count - 1)]
            meta["output_top_logprobs"] = [[sampled, *others] for sampled in logprobs[start:]]
        if entry.request.get("return_sampling_mask"):
            meta["output_token_sampling_mask"] = [mask_of(token_id) for token_id in ids[start:]]
            meta["output_token_sampling_logprobs"] = [value / 2 for value in values[start:]]
        if entry.finish and not self._old:
            meta["weight_versions"], position = [], 0
            for version, run in itertools.groupby(entry.versions):
                end = position + len(list(run))
                meta["weight_versions"].append({"version": version, "start": position, "end": end})
                position = end
        if entry.finish and entry.request.get("return_routed_experts"):
            routed = routing([*entry.prompt, *ids], self.ledger.index(entry) if entry in self.ledger else 0)
            offset = 0 if self.setup.ignores_routing_offset else entry.request["routed_experts_start_len"]
            meta["routed_experts"] = base64.b64encode(routed[offset:].tobytes()).decode()
        echo = {"prompt_token_ids": entry.prompt} if entry.request.get("return_prompt_token_ids") else {}
        return {"output_ids": ids[start:], "meta_info": meta} | echo


def mask_of(token_id):
    """A sampling mask of one to three IDs. The token's logprob in it is half of its plain one."""
    return list(range(token_id, token_id + 1 + token_id % 3))


def routing(ids, call):
    """Two layers of two experts for each token that was read. They name the token, its place and the call."""
    return np.array([[[token % 251, place], [call, 1]] for place, token in enumerate(ids[:-1])], "<i4")


def judge(rows, ledger, *, untrained=()):
    """Assert the invariant: each sample in the ledger is trained once, after the IDs that it followed."""
    wanted = [entry for index, entry in enumerate(ledger) if index not in untrained and entry.ids]
    for entry in wanted:
        start, end = len(entry.prompt), len(entry.prompt) + len(entry.ids)
        holders = [row for row in rows if row["logprobs"][start:end] == entry.logprobs]
        assert len(holders) == 1, f"sample {ledger.index(entry)} is trained in {len(holders)} rows"
        assert holders[0]["token_ids"][:end] == entry.prompt + entry.ids
        assert all(holders[0]["loss_mask"][start:end])
    assert sum(sum(row["loss_mask"]) for row in rows) == sum(len(entry.ids) for entry in wanted)
    for row in rows:
        assert len(row["token_ids"]) == len(row["loss_mask"])
        assert [bool(value) for value in row["logprobs"]] == [bool(flag) for flag in row["loss_mask"]]
