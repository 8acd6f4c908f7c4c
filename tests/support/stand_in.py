"""A stand-in for vLLM on loopback, in this process, for causing faults. It has our calls, and their traps."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


class Refused(Exception):
    """Its arguments are the status and the message."""


class StandIn:
    """`before[route]` is called with a request's body, and `after[route]` with its answer, which it may change."""

    def __init__(self, source, dtype=torch.float32, lora_rank=8, **flags):
        self.source, self.dtype = source, dtype
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.flags = {
            "logprobs_mode": "processed_logprobs", "max_model_len": 128, "generation_config": "vllm",
            "override_generation_config": {}, "dtype": str(dtype),
        } | flags  # fmt: skip
        self.lora = {"max_lora_rank": lora_rank} if lora_rank else None
        self.environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True, "VLLM_MAX_STOP_STRINGS": 4}
        self.before, self.after, self.calls = {}, {}, []
        self.skips = lambda name: False  # whether a push silently leaves this tensor out
        self._computing, self._port = threading.Lock(), 0
        self.forget()
        self.start()

    def forget(self):
        """As after a restart."""
        model = AutoModelForCausalLM.from_pretrained(self.source, dtype=self.dtype).requires_grad_(False)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)  # vLLM packs its own copy.
        self.model, self.adapters, self.version = model, {}, "default"

    def start(self):
        self._http = _Server(("127.0.0.1", self._port), _Handler)
        self._http.stand_in, self._port = self, self._http.server_port
        self.url = f"http://127.0.0.1:{self._port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def bodies(self, route):
        return [body for called, body in self.calls if called == route]

    def answer(self, path, body):
        route = path.partition("?")[0].rpartition("/")[2]
        route = "probe" if "prompt_logprobs" in body else route
        self.calls.append((route, body))
        self.before.get(route, id)(body)
        with self._computing:
            answer = getattr(self, f"_{route}")(body)
        self.after.get(route, id)(answer)
        return answer

    def _health(self, _):
        return None

    def _models(self, _):
        return {"data": [{"id": name, "root": self.source} for name in ("served", *self.adapters)]}

    def _server_info(self, _):
        return {"vllm_config": {"model_config": self.flags, "lora_config": self.lora}, "vllm_env": self.environment}

    def _weight_info(self, _):
        return {"weight_version": self.version}

    def _update_weight_version(self, body):
        self.version = body["new_version"]

    def _reset_prefix_cache(self, _):
        return {"success": True}

    def _collective_rpc(self, body):
        tensors = self._read(Path(body["kwargs"]["weights_path"]) / "model.safetensors")
        ours = self.model.state_dict()
        if unfit := [name for name in tensors if name not in ours or ours[name].shape != tensors[name].shape]:
            raise Refused(500, f"{unfit[0]} does not fit")
        self.model.load_state_dict(tensors, strict=False)
        return {"results": [None]}

    def _load_lora_adapter(self, body):
        folder = Path(body["lora_path"])
        tensors = self._read(folder / "adapter_model.safetensors")
        config, merged = json.loads((folder / "adapter_config.json").read_text()), {}
        for name in (name for name in tensors if "lora_B" in name):
            target = name.removeprefix("base_model.model.").replace(".lora_B", "")
            change = tensors[name] @ tensors[name.replace("lora_B", "lora_A")] * config["lora_alpha"] / config["r"]
            merged[target] = (self.model.get_parameter(target) + change).to(self.dtype)
        self.adapters[body["lora_name"]] = merged

    def _unload_lora_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refused(404, "no such adapter")

    def _read(self, file):
        if not file.exists():
            raise Refused(500, "no weights there")
        return {name: tensor for name, tensor in load_file(file).items() if not self.skips(name)}

    def _logits(self, model, rows):
        if model != "served" and model not in self.adapters:
            raise Refused(404, "no such model")
        return torch.func.functional_call(self.model, self.adapters.get(model, {}), torch.tensor(rows)).logits.float()

    def _probe(self, body):
        tokens = body["prompt"]
        logp = self._logits(body["model"], [tokens])[0].log_softmax(-1)
        places = [{token: {"logprob": float(row[token])}} for row, token in zip(logp, tokens[1:], strict=False)]
        return {"choices": [{"prompt_logprobs": [None, *places]}]}

    def _completions(self, body):
        if len(body["stop"]) > 4 or (body["n"] > 1 and not body["temperature"]):
            raise Refused(400, "too many stop strings, or greedy samples")
        room = min(body["max_tokens"], self.flags["max_model_len"] - len(body["prompt"]))
        generators = [torch.Generator().manual_seed(body["seed"] + index) for index in range(body["n"])]
        rows, logprobs = [list(body["prompt"]) for _ in generators], [[] for _ in generators]
        for _ in range(room):
            logits = self._logits(body["model"], rows)[:, -1] / (body["temperature"] or 1)
            if body["top_k"]:
                logits[logits < logits.topk(body["top_k"]).values[:, -1:]] = -torch.inf
            for row, own, logp, generator in zip(rows, logprobs, logits.log_softmax(-1), generators, strict=True):
                row.append(
                    int(logp.exp().multinomial(1, generator=generator) if body["temperature"] else logp.argmax())
                )
                own.append(float(logp[row[-1]]))
        choices = [self._choice(body, row[-room:], own) for row, own in zip(rows, logprobs, strict=True)]
        return {"choices": [choice | {"index": index} for index, choice in enumerate(choices)]}

    def _choice(self, body, tokens, logprobs):
        for end in range(1, len(tokens) + 1):
            text = self.tokenizer.decode(tokens[:end])
            if stopped := tokens[end - 1] in body["stop_token_ids"] or any(stop in text for stop in body["stop"]):
                break
        reason = "stop" if stopped else "length"
        return {"token_ids": tokens[:end], "logprobs": {"token_logprobs": logprobs[:end]}, "finish_reason": reason}


class _Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 1024, False


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        threading.current_thread().connection = self.connection
        with suppress(ConnectionError):  # The client left, or a fault drops the connection.
            try:
                status, answer = 200, self.server.stand_in.answer(self.path, body)
            except Refused as refusal:
                status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
            text = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *_):
        pass
