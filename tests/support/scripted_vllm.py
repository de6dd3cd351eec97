"""The scripted engine on vLLM's wire, with the same script and ledger."""

import json

from aiohttp import web

from tests.support.scripted import ScriptedEngine

GENERATE, COMPLETIONS = "/inference/v1/generate", "/v1/completions"


class ScriptedVLLM(ScriptedEngine):
    """It knows the `flags` enable_scale_out, enable_force_include_usage, skip_tokenizer_init, dp_size
    and runtime_lora_updating.
    """

    logprob_mode = "raw"

    def __init__(self, tokenizer, *, release="0.35.0", **setup):
        self.minor = int(release.split(".")[1])
        super().__init__(tokenizer, incremental=True, **setup)

    def _routes(self):
        verbs = ("load", "unload") if self.setup.flags.get("runtime_lora_updating") else ()
        return [
            *(web.post(f"/v1/{verb}_lora_adapter", self._change_adapters) for verb in verbs),
            web.post(GENERATE, self._serve),
            web.post(COMPLETIONS, self._serve),
            web.get("/v1/models", self._models),
            web.get("/weight_info", self._weight_info),
            web.get("/metrics", self._metrics),
        ]

    async def _models(self, request):
        base = {"id": self.setup.name, "root": self.setup.model_path, "max_model_len": self.window}
        return web.json_response({"data": [base, *self._adapter_cards()]})

    async def _weight_info(self, request):
        return web.json_response({"weight_version": self.version})

    async def _metrics(self, request):
        ranks = range(self.setup.flags.get("dp_size", 1))
        lines = (f'vllm:num_requests_running{{engine="{rank}",model_name="base"}} 0.0\n' for rank in ranks)
        return web.Response(text="".join(lines))

    def _refusal(self, path, body, params):
        flags = self.setup.flags
        if path == GENERATE and self.minor >= 32 and not flags.get("enable_scale_out"):
            return 403, "Scale-out endpoints are disabled.", None
        if body.get("model") not in (None, self.setup.name, *self.setup.adapters):
            return 404, f"The model `{body['model']}` does not exist.", "model"
        if params["temperature"] > 2:
            return 400, f"temperature must be in [0, 2], got {params['temperature']}.", "temperature"
        if params.get("stop") and flags.get("skip_tokenizer_init"):
            return 400, "stop strings are only supported when detokenize is True.", None
        if self.setup.draft_slots and (params["min_p"] or params.get("logit_bias")):
            return 400, "The min_p and logit_bias sampling parameters are not yet supported.", None
        return None

    def _objection(self, body):
        return None

    async def _serve(self, request):
        body = await request.json()
        params = body.get("sampling_params", body)
        if refusal := self._refusal(request.path, body, params):
            status, message, param = refusal
            error = {"message": message, "code": status, "param": param}
            return web.json_response({"error": error}, status=status)
        if self.minor < 32:
            params.pop("stream_interval", None)
        # The ledger and the script go by SGLang's names.
        asked = body | {
            "rid": body["request_id"],
            "input_ids": body.get("token_ids") or body["prompt"],
            "sampling_params": params | {"max_new_tokens": params["max_tokens"]},
            "top_logprobs_num": params["logprobs"],
        }
        headers = dict(request.headers) | {"X-SMG-Routing-Key": request.headers["X-Session-ID"]}
        outputs = self._outputs(asked, headers)
        if not body["stream"]:
            return web.json_response(self._reply(request.path, await anext(outputs)))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for output in outputs:
            if output["output_ids"] or self.minor >= 32:
                await self._write(response, json.dumps(self._reply(request.path, output)))
        if self.setup.flags.get("enable_force_include_usage"):
            usage = {"prompt_tokens": len(asked["input_ids"])}
            await self._write(response, json.dumps({"choices": [], "usage": usage}))
        await self._write(response, "[DONE]")
        return response

    def _reply(self, path, output):
        meta = output["meta_info"]
        own = meta["output_token_logprobs"]
        tops = meta.get("output_top_logprobs") or [[entry] for entry in own]
        choice = {
            "token_ids": output["output_ids"],
            "finish_reason": (meta["finish_reason"] or {}).get("type"),
        }
        if path == COMPLETIONS:
            choice["logprobs"] = {
                "tokens": [f"token_id:{token}" for _, token, _ in own],
                "token_logprobs": [value for value, _, _ in own],
                "top_logprobs": [{f"token_id:{token}": value for value, token, _ in top} for top in tops],
            }
            return {"choices": [choice]}

        def named(value, token, _):
            name = {"token_id": token} if self.minor >= 32 else {"token": f"token_id:{token}"}
            return name | {"logprob": value}

        content = [
            named(*entry) | {"top_logprobs": [named(*other) for other in top]}
            for entry, top in zip(own, tops, strict=True)
        ]
        spans = {"weight_versions": meta.get("weight_versions")} if self.minor >= 32 else {}
        return {"choices": [choice | {"logprobs": {"content": content}} | spans]}
