"""Rank 0: as much of OpenAI's chat API as `ddpctl test` and `ddpctl chat` use. A free worker answers each request."""

import argparse
import json
import queue
from collections.abc import Iterator
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch.distributed as dist


class Handler(BaseHTTPRequestHandler):
    workers: queue.SimpleQueue[int] = queue.SimpleQueue()

    def do_GET(self) -> None:
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        if self.path != "/v1/chat/completions":
            return self.reply(404, {"error": {"message": "only /v1/chat/completions is served"}})
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            messages = [{"role": str(one["role"]), "content": str(one["content"])} for one in body["messages"]]
            job = {"messages": messages, "max_tokens": int(body.get("max_tokens") or 256)}
            if not messages or job["max_tokens"] < 1 or body.get("temperature"):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            return self.reply(400, {"error": {"message": "send `messages`; answers are greedy, so no `temperature`"}})
        if not body.get("stream"):
            message = {"role": "assistant", "content": "".join(self.ask(job))}
            return self.reply(200, {"choices": [{"index": 0, "message": message}]})
        self.begin(200, "text/event-stream")
        for piece in self.ask(job):
            chunk = {"choices": [{"index": 0, "delta": {"content": piece}}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def ask(self, job: dict[str, Any]) -> Iterator[str]:
        worker = self.workers.get()
        dist.send_object_list([job], dst=worker)
        pieces = iter(lambda: receive(worker), None)
        try:
            yield from pieces
        finally:
            list(pieces)  # a worker finishes its answer even if the client has left
            self.workers.put(worker)

    def begin(self, status: int, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def reply(self, status: int, body: dict[str, Any]) -> None:
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        if self.path != "/health":
            super().log_request(code, size)


def receive(worker: int) -> Any:
    box = [None]
    dist.recv_object_list(box, src=worker)
    return box[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8100)
    port = parser.parse_args().port
    dist.init_process_group("gloo", timeout=timedelta(days=365))  # an idle receive ends for good at the timeout
    dist.barrier()  # listen only once the workers have loaded: `ddpctl start` waits for /health
    for worker in range(1, dist.get_world_size()):
        Handler.workers.put(worker)
    print(f"listening on port {port}")
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    main()
