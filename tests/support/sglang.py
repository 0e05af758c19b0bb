"""A stand-in for the routes of SGLang 1.0.1 that Batchmill uses, after its source."""

import asyncio
import json
import subprocess
import sys
import threading

from aiohttp import web
from tokenizers import Tokenizer

from batchmill_workers.profile import locate
from tests.support.processes import free_port

FIELDS = {
    *("max_new_tokens", "min_new_tokens", "stop_token_ids", "ignore_eos", "no_stop_trim"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "sampling_seed", "stream_interval"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("regex", "ebnf", "structural_tag"),
}


class SglangStandIn:
    """It says `script`, from where the prompt's end leaves off, in a thread of its own.

    Each of `faults` befalls one request for more than a token: a status, or a number of events
    below 100 after which the connection drops.
    """

    def __init__(self, folder, key=None, **settings):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.loaded, self.key, self.settings = str(folder), key, settings
        self.own_eos = set(
            self._ids(json.loads((folder / "tokenizer_config.json").read_text())["eos_token"])
        )
        self.script, self.faults, self.adapters = "Hi<|done|>", [], []
        self.requests, self.aborted, self.pause = [], 0, 0
        self.holds_grammars, self.is_broken, self.redirect = True, False, None
        self.cap, self.busy = 10_000, "The request queue is full."
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        async def listen():
            app = web.Application(middlewares=[self._guard])
            app.router.add_route("*", "/{path:.*}", self._answer)
            self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    @web.middleware
    async def _guard(self, request, handler):
        given = request.headers.get("Authorization")
        if self.redirect:
            raise web.HTTPTemporaryRedirect(self.redirect + request.path)
        if given != (self.key and f"Bearer {self.key}"):
            return web.json_response({"error": f"Unauthorized: {given}"}, status=401)
        return await handler(request)

    async def _answer(self, request):
        if request.path == "/generate":
            return await self._generate(request, await request.json())
        if request.path == "/v1/tokenize":
            return web.json_response({"tokens": self._ids((await request.json())["prompt"])})
        card = {"id": "served", "root": "served", "owned_by": "sglang", "max_model_len": 512}
        adapters = [card | {"id": name, "parent": "served"} for name in self.adapters]
        sizes = {"max_req_len": 511, "max_total_num_tokens": 9000, "dp_size": 2}
        routes = {
            "/v1/models": {"data": [card, *adapters]},
            "/model_info": {"model_path": self.loaded},
            "/server_info": {"version": "1.0.1", **sizes, **self.settings},
        }
        return web.json_response(
            routes.get(request.path), status=200 if request.path in routes else 404
        )

    def _ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _sequence(self, prompt, fields):
        ids = self._ids(self.script)
        tag = json.loads(fields.get("structural_tag", "{}")).get("format", {})
        if tag.get("type") == "const_string" and self.holds_grammars:
            ids = [*self._ids(tag["value"]), *self.own_eos]
        said = max(n for n in range(len(ids)) if prompt[len(prompt) - n :] == ids[:n])
        ids = ids[said:][: min(fields["max_new_tokens"] or 511 - len(prompt), self.cap)]
        stops = set() if fields["ignore_eos"] else {*fields["stop_token_ids"], *self.own_eos}
        for at, token in enumerate(ids):
            if token in stops:
                return ids[: at + 1], {"type": "stop", "matched": token}
        return ids, {"type": "length", "length": len(ids)}

    async def _generate(self, request, body):
        fields = body["sampling_params"]
        assert fields.keys() <= FIELDS and fields["top_k"] != 0 and body["stream"]
        self.requests.append(body)
        fault = self.faults.pop(0) if self.faults and fields["max_new_tokens"] != 1 else None
        if self.is_broken or (fault or 0) >= 100:
            message = self.busy if fault == 503 else "It went wrong."
            return web.json_response({"error": {"message": message}}, status=fault or 500)
        ids, finish = self._sequence(body["input_ids"], fields)
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        start = 0
        for number, end in enumerate(
            sorted({*range(1, len(ids), fields["stream_interval"]), len(ids)})
        ):
            if number == fault:
                request.transport.close()
                return reply
            some = ids[start:end]
            about = {"finish_reason": finish if end == len(ids) else None, "cached_tokens": 3}
            if body.get("return_logprob"):
                about["output_token_logprobs"] = [[-2.0, token, None] for token in some]
            if body.get("top_logprobs_num"):
                about["output_top_logprobs"] = [[[-1.0, 40, None], [None, 41, None]] for _ in some]
            event = {"text": "", "output_ids": some, "meta_info": about}
            try:
                await reply.write(b"data: %b\n\n" % json.dumps(event).encode())
            except ConnectionError:
                self.aborted += 1
                return reply
            await asyncio.sleep(self.pause)
            start = end if self.settings.get("incremental_streaming_output") else 0
        await reply.write(b"data: [DONE]\n\n")
        return reply


if __name__ == "__main__":  # MODEL SCRIPT COMMAND..., which gets the URL as its last argument
    with SglangStandIn(locate(sys.argv[1])) as server:
        server.script = sys.argv[2]
        sys.exit(subprocess.call([*sys.argv[3:], server.url]))
