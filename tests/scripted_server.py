"""A language-model server on 127.0.0.1 whose answers follow a rule, and which can have real
servers' faults.
"""

import http.server
import json
import re
import threading
import time


def last_label(prompt):
    labels = re.findall(r"Label:( \w+)\n", prompt)
    return labels[-1] if labels else " <b>=1+1"


def pieces(text):
    return re.findall(r" ?\w{1,4}|\W", text)


class Server(http.server.ThreadingHTTPServer):
    """By default it answers with the last demonstration's label, reports no usage, and scores as
    vLLM does.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.status = lambda _: 200
        self.refusal = lambda body: None
        self.answer = last_label
        self.finish_reason = "stop"
        self.can_score = True
        self.spell = lambda token: [token]
        self.count = self.models = self.slots = None


class Handler(http.server.BaseHTTPRequestHandler):
    def send(self, status, reply):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        models = self.server.models
        self.send(200 if models else 404, {"data": [{"id": name} for name in models or ()]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body)
        if (status := server.status(len(server.requests))) != 200:
            return self.send(status, {"error": self.headers["Authorization"]})
        if message := server.refusal(body):
            return self.send(400, {"error": {"message": message}})
        if isinstance(server.slots, threading.Semaphore):
            if not server.slots.acquire(blocking=False):
                return self.send(500, {"error": {"message": "Context size has been exceeded."}})
            time.sleep(0.02)
            server.slots.release()
        prompt = body.get("prompt") or "\n".join(message["content"] for message in body["messages"])
        text = server.answer(prompt)
        choice = {"text": text, "message": {"content": text}, "finish_reason": server.finish_reason}
        if body.get("echo") and server.can_score:
            tokens = [*(part for token in pieces(prompt) for part in server.spell(token)), "\n"]
            choice["logprobs"] = {
                "tokens": tokens,
                "token_logprobs": [None, *(-1.0 for _ in tokens[1:])],
            }
        usage = server.count and {"prompt_tokens": server.count(body), "completion_tokens": 1}
        return self.send(200, {"choices": [choice], "model": body["model"], "usage": usage})

    def log_message(self, *_):
        pass
