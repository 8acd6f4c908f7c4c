"""A chat server on loopback, for causing faults."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


def said(content, finish_reason="stop", tokens=3, prompt_tokens=9, model="served", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return 200, {"model": model, "choices": [choice | {"finish_reason": finish_reason}], "usage": usage}, {}


def failed(status, message="", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


def seeded(body):
    """Right for a third of the seeds, if the gold is 1."""
    return said(f"{body.get('seed')} gives \\boxed{{{body.get('seed', 0) % 3}}}")


class ChatServer(ThreadingHTTPServer):
    """`answer(body)` gives the status, the JSON or text, and the headers; or None, to drop the connection."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.answer = f"http://127.0.0.1:{self.server_port}", seeded
        self.bodies, self.keys, self.paths = [], set(), set()
        Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def first(self, *faults):
        """These answers, one to a request, and then the usual ones."""
        left, usual = iter(faults), self.answer
        self.answer = lambda body: next(left, usual(body))

    def handle_error(self, *_):
        """A client that has given up closes its connections."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        self.server.paths.add(self.path)
        if answer := self.server.answer(body):
            status, content, headers = answer
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
