"""The real server, through the official client: three stages on two engines, and a tiny random model."""

import concurrent.futures
import json
import socket

import pytest

from launcher.ops.api.chat import Chat
from launcher.ops.api.check import check_api
from launcher.ops.api.client import ApiClient, ApiFailure
from tests.support.models import add_tokenizer, tiny_model
from tests.support.mutants import check_reply, mutants
from tests.support.needs import need_module
from tests.support.server import serving
from tests.support.waiting import wait_until

need_module("mlx_lm")
need_module("openai")

import openai  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, about /v1/completions

HELLO = [{"role": "user", "content": "Grüße, 世界"}]
CONTEXT = 4000


class Reference:
    """Single-process transformers."""

    def __init__(self, folder):
        self.folder = folder
        self.model = tiny_model("llama", folder, max_position_embeddings=CONTEXT, tie_word_embeddings=False)
        self.model.lm_head.weight.data[:3] = 0  # special tokens never win, so no answer ends early
        self.model.save_pretrained(folder)
        self.tokenizer = add_tokenizer(folder)

    def greedy(self, prompt, count):
        import torch

        if not isinstance(prompt, str):
            prompt = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        tokens = torch.tensor([self.tokenizer.encode(prompt)])
        answer = self.model.generate(tokens, max_new_tokens=count, do_sample=False)[0, tokens.shape[1] :]
        return self.tokenizer.decode(answer, skip_special_tokens=True)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(reference, tmp_path_factory):
    options = ("--split=1,3,1", "--max-batch=8", "--max-queue=8", f"--cache-tokens={CONTEXT}")
    logs = tmp_path_factory.mktemp("logs")
    with serving(reference.folder, logs, *options, engines=("torch", "mlx", "torch"), key="sesame") as running:
        yield running
        assert "Traceback" not in running.log(0)


@pytest.fixture
def client(server):
    with server.client() as made:
        yield made


def complete(client, prompt="Once", **settings):
    return client.completions.create(**{"model": "tiny", "prompt": prompt, "temperature": 0, **settings})


def test_a_chat_gets_the_greedy_text_of_transformers_with_its_usage(client, reference):
    reply = client.chat.completions.create(model="tiny", messages=HELLO, temperature=0, max_tokens=40)
    assert reply.choices[0].message.content == reference.greedy(HELLO, 40)
    assert (reply.choices[0].finish_reason, reply.choices[0].message.role) == ("length", "assistant")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (34, 40, 74)


def test_a_stream_adds_up_to_the_same_text_and_ends_with_its_usage(client, reference):
    *chunks, last = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        temperature=0,
        max_completion_tokens=200,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reference.greedy(HELLO, 200)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens) == ([], 200)


def test_greedy_answers_do_not_depend_on_their_neighbours(client, reference):
    # Together these outgrow the cache, so some must wait.
    asked = [(f"{number} and so on, " * (1 + 9 * number % 70), 5 + 7 * number % 50) for number in range(16)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda one: complete(client, one[0], max_tokens=one[1]), asked))
    assert [reply.choices[0].text for reply in replies] == [reference.greedy(*one) for one in asked]


def test_a_stop_string_ends_the_text_just_before_it(client, reference):
    whole = reference.greedy("Once", 60)
    stop = whole[30:34]
    reply = complete(client, max_tokens=60, stop=["never there", stop]).choices[0]
    assert (reply.text, reply.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in complete(client, max_tokens=60, stop=stop, stream=True))
        == reply.text
    )


def test_a_seed_repeats_a_sampled_answer(client, reference):
    texts = [complete(client, temperature=1, top_p=0.9, seed=seed).choices[0].text for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4
    assert complete(client, temperature=2, top_p=0).choices[0].text == reference.greedy("Once", 16)


def test_echo_gives_the_log_likelihoods_of_transformers_for_a_list_of_prompts(client, reference):
    import torch

    prompts = [reference.tokenizer.encode(text) for text in ("Grüße, 世界", "and so on, " * 30)]
    reply = complete(client, prompts, echo=True, logprobs=1, max_tokens=1)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        with torch.no_grad():
            expected = reference.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        found = choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0], len(found.tokens)) == (None, None, len(prompt) + 1)
        assert found.token_logprobs[1:-1] == pytest.approx(
            expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3
        )
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
            expected.amax(-1).tolist(), abs=1e-3
        )
    scored = complete(client, "Once", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (scored.text, scored.logprobs.tokens, scored.logprobs.text_offset) == ("Once", [*"Once"], [0, 1, 2, 3])


def test_generated_bad_requests_leave_a_request_beside_them_unharmed(server, client, reference):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        beside = pool.submit(complete, client, max_tokens=150)
        for path, body in mutants(seed=100, count=150):
            status, reply = server.post(path, json.dumps(body).encode())
            check_reply(path, body, status, reply.decode())
        assert beside.result().choices[0].text == reference.greedy("Once", 150)


def test_a_long_chain_of_references_in_a_schema_is_followed_to_its_end(client):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(2700)}
    schema = {"$defs": {**links, "2700": {"const": 7}}, "$ref": "#/$defs/0"}
    asked = {"type": "json_schema", "json_schema": {"name": "chain", "schema": schema}}
    reply = client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=5, response_format=asked)
    assert reply.choices[0].message.content == "7"


def test_neutral_values_are_accepted(client, reference):
    neutral = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "user": "me", "logit_bias": {}, "tools": []}
    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    reply = client.chat.completions.create(
        model="tiny", messages=parts, temperature=0, max_tokens=5, logprobs=False, stop=None, **neutral
    )
    assert reply.choices[0].message.content == reference.greedy(HELLO, 5)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"logprobs": 21}, "logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"seed": 1.5}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": ["a", 5]}, "prompt"),
        ({"prompt": [5, 320]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": "\ud800"}, None),
        ({"prompt": "x" * CONTEXT}, "prompt"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": ["user"], "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_or_unsupported_parameter_is_refused_by_name(server, body, param):
    path, base = ("/v1/chat/completions", {}) if "messages" in body else ("/v1/completions", {"prompt": "a"})
    status, reply = server.post(path, json.dumps({**base, **body}).encode())
    error = json.loads(reply)["error"]
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")


@pytest.mark.parametrize(
    ("path", "data", "expected"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", b" " * (2**20 + 1), 413),
        ("/v1/completions", b'{"model": "gpt-4", "prompt": "a"}', 404),
        ("/v1/embeddings", b"{}", 404),
        ("/v1/completions", None, 405),
    ],
    ids=["cut", "list", "binary", "deep", "huge", "other model", "other path", "GET"],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, path, data, expected):
    status, reply = server.post(path, data)
    assert (status, set(json.loads(reply)["error"])) == (expected, {"message", "type", "param", "code"})


def test_only_health_needs_no_key(server, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with server.client("wrong") as stranger, pytest.raises(openai.AuthenticationError):
        complete(stranger)
    for path in ("/v1/models", "/metrics"):
        with pytest.raises(ApiFailure, match="401"):
            ApiClient(server.url).get(path)
    assert server.healthy()


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_slots(server, client):
    left_before = sum(server.metric('requests_total{outcome="disconnected"}'))
    connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(16)]
    for number, connection in enumerate(connections):
        body = json.dumps({"prompt": "a", "max_tokens": CONTEXT - 1, "temperature": 0, "stream": number % 2 == 0})
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\nContent-Length: {len(body)}"
        )
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
    wait_until(lambda: sum(server.metric("requests_running") + server.metric("requests_waiting")) == 16, "a full queue")
    with pytest.raises(openai.RateLimitError):
        complete(client)
    tokens, steps = server.metric("stage_tokens_total")[0], server.metric("steps_total")[0]
    wait_until(lambda: server.metric("steps_total")[0] > steps + 50, "fifty steps")
    steps = server.metric("steps_total")[0] - steps
    assert (server.metric("stage_tokens_total")[0] - tokens) / steps > 1.5, "requests share their steps"
    for connection in connections:
        connection.close()
    wait_until(lambda: server.metric("stage_sequences") == [0, 0, 0], "every stage to drop its caches")
    assert server.metric('requests_total{outcome="disconnected"}') == [left_before + 16]
    assert complete(client).choices[0].text


def test_the_api_check_passes_and_sees_every_stage(server):
    checkup = check_api(server.url, "sesame", stages=3)
    assert checkup.ok
    values = {row.name: row.value for row in checkup.measurements}
    assert list(values) == ["health", "completion", "streaming", "repeatable", "stages", "first token", "speed"]
    assert values["stages"] == 3
    assert "stage 3 of 4" in check_api(server.url, "sesame", stages=4).findings[0].message
    assert "api_key_env" in check_api(server.url, stages=3).findings[0].remedy


def test_a_chat_remembers_and_drops_its_oldest_exchange_when_the_context_is_full(server, reference):
    chat = Chat(ApiClient(server.url, "sesame"), "Be brief.", temperature=0, max_tokens=8)
    said = [{"role": "system", "content": "Be brief."}]
    for question in ("a" * 2500, "b", "c" * 2000):
        answer = "".join(chat.ask(question))
        said += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    assert chat.forgotten == 1
    assert answer == reference.greedy([said[0], *said[3:6]], 8)
