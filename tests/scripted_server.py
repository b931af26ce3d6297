"""A language-model server on 127.0.0.1 whose answers follow a rule."""

import http.server
import json
import re


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers with the label of the last demonstration, and scores as vLLM's completions endpoint does."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        status = self.server.status(len(self.server.requests))
        labels = re.findall(r"Label:( \w+)\n", body["prompt"])
        choice = {"text": labels[-1] if labels else " <b>=1+1", "finish_reason": "stop"}
        if body.get("echo") and self.server.can_score:
            tokens = [*re.findall(r" ?\w{1,4}|\W", body["prompt"]), "\n"]
            choice["logprobs"] = {"tokens": tokens, "token_logprobs": [None, *(-1.0 for _ in tokens[1:])]}
        reply = {"choices": [choice]} if status == 200 else {"error": self.headers["Authorization"]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
