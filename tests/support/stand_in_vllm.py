"""A server on loopback with vLLM's routes, in front of a real transformers model.

tests/apart/test_vllm_schema.py holds what it is sent, and what it answers, to vLLM's own classes.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


class StandIn:
    def __init__(self, folder):
        self.folder, self.exchanges, self.key = folder, [], None
        self.ignores_pushes = self.raw_log_probs = False
        self.before = lambda path, body: None
        """Called on each request. It may give a status to fail with, or 0 to hang up."""
        self._lock = threading.Lock()
        self.restart()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def restart(self):
        self.models = {"base": AutoModelForCausalLM.from_pretrained(self.folder)}

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, body):
        with self._lock, torch.no_grad():
            if path == "/v1/models":
                parents = {name: None if name == "base" else "base" for name in self.models}
                cards = [{"id": k, "owned_by": "vllm", "parent": x} for k, x in parents.items()]
                return 200, {"data": cards}
            if path == "/v1/completions" and body["model"] in self.models:
                return 200, self._completion(body)
            if path == "/v1/load_lora_adapter":
                base = AutoModelForCausalLM.from_pretrained(self.folder)
                adapted = PeftModel.from_pretrained(base, body["lora_path"])
                self.models[body["lora_name"]] = (
                    self.models["base"] if self.ignores_pushes else adapted
                )
                return 200, "Success"
            if path == "/v1/unload_lora_adapter" and self.models.pop(body["lora_name"], None):
                return 200, "Success"
            if path == "/collective_rpc":
                if not self.ignores_pushes:
                    folder = body["kwargs"]["weights_path"]
                    self.models["base"] = AutoModelForCausalLM.from_pretrained(folder)
                return 200, {"results": [None]}
            return (200, {"success": True}) if path == "/reset_prefix_cache" else (404, {})

    def _completion(self, body):
        model, tokens, scores, tops = self.models[body["model"]], [], [], []
        noise = torch.Generator().manual_seed(body["seed"])
        while len(tokens) < body["max_tokens"] and not {*tokens} & {*body["stop_token_ids"]}:
            logits = model(torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            tempered = (logits / (body["temperature"] or 1e-6)).log_softmax(-1)
            shown = logits.log_softmax(-1) if self.raw_log_probs else tempered
            tokens.append(int(torch.multinomial(tempered.exp(), 1, generator=noise)))
            scores.append(float(shown[tokens[-1]]))
            top = [tokens[-1], *shown.argsort(descending=True)[: body["logprobs"]].tolist()]
            tops.append({f"token_id:{x}": float(shown[x]) for x in top})
        choice = {"index": 0, "text": "", "token_ids": tokens}
        choice["logprobs"] = {"token_logprobs": scores, "top_logprobs": tops}
        choice["finish_reason"] = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
        return {"model": body["model"], "choices": [choice], "usage": {}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that has stopped waiting has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self, body=None):
        own, given = self.server.stand_in, self.headers.get("Authorization")
        if own.key and given != f"Bearer {own.key}":
            status, answer = 401, {}
        elif (status := own.before(self.path, body)) is None:
            status, answer = own.answer(self.path, body)
            own.exchanges.append((self.path, body, answer))
        else:
            answer = {"error": f"cannot serve {given}"}
        if status:
            self.send_response(status)
            is_text = isinstance(answer, str)
            self.send_header("Content-Type", "text/plain" if is_text else "application/json")
            self.end_headers()
            self.wfile.write((answer if is_text else json.dumps(answer)).encode())

    def do_POST(self):
        self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass
