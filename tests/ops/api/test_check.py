"""Faulty servers. The real ones are checked in tests/serve and tests/ops/serving/test_serving.py."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from launcher.ops.api.check import check_api
from tests.support.sshd import free_port

STREAM = 'data: {"choices": [{"text": "five, "}]}\n\n: comment\n\ndata: {"choices": [{"text": "six"}]}\n\n'


@contextlib.contextmanager
def own_server(
    health=200, texts=("five, six",), stream=STREAM + "data: [DONE]\n\n", kind="text/event-stream", raw=None, chat=None
):
    """Without `chat`, it knows only /health and /v1/completions. It is under a path as behind Kubernetes' proxy."""
    answers = itertools.cycle(texts)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(health if self.path == "/proxied/health" else 404)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if chat and self.path == "/proxied/v1/chat/completions":
                self.reply(200, json.dumps({"choices": [{"message": chat}]}))
            elif self.path != "/proxied/v1/completions":
                self.reply(404)
            elif body.get("stream"):
                self.reply(200, stream, kind)
            else:
                self.reply(200, raw or json.dumps({"choices": [{"text": next(answers)}]}))

        def reply(self, status, text="", kind="application/json"):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/proxied/"
        server.shutdown()


def test_the_least_server_passes():
    with own_server() as url:
        checkup = check_api(url)
    assert checkup.ok
    assert all(row.ok for row in checkup.measurements)
    assert {row.name: row.detail for row in checkup.measurements}["stages"].startswith("not checked")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"health": 503}, "health: /health answered 503"),
        ({"texts": [""]}, "completion: the answer is empty"),
        ({"texts": [7]}, "completion: the reply of /v1/completions is not in OpenAI's shape"),
        ({"raw": "<html>"}, "completion: the reply of /v1/completions is not in OpenAI's shape"),
        ({"texts": ["five, six", "seven"]}, "repeatable: the same request gave 'five, six', then 'seven'"),
        ({"texts": ["seven"]}, "repeatable: the same request gave 'seven', then 'five, six'"),
        ({"kind": "application/json"}, "streaming: /v1/completions does not stream"),
        ({"stream": STREAM}, "streaming: the stream broke off before its end"),
        ({"stream": "data: [DONE]\n\n"}, "streaming: the stream holds no text"),
        ({"stream": 'data: {"error": {"message": "no memory"}}\n\n'}, "streaming: the stream broke off: no memory"),
    ],
)
def test_a_fault_fails_the_check_that_it_belongs_to(fault, message):
    with own_server(**fault) as url:
        checkup = check_api(url)
    (finding,) = checkup.findings
    assert finding.message.startswith(message)
    assert not checkup.ok


def test_nothing_more_is_tried_on_a_server_that_is_down():
    checkup = check_api(f"http://127.0.0.1:{free_port()}")
    assert [row.detail for row in checkup.measurements[1:]] == ["not tried"] * 6
    assert "did not answer" in checkup.findings[0].message


def test_a_model_that_is_still_reasoning_at_the_last_token_passes():
    with own_server(chat={"content": "", "reasoning_content": "The user wants"}) as url:
        assert check_api(url).findings == ()
