import pytest

from tests.support.scripted import HELLO, scripted_api

PATH = "/v1/chat/completions"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


@pytest.fixture(scope="module")
def keyless():
    with scripted_api(cors="http://localhost:3000,HTTPS://Chat.test:443/") as api:
        yield api


@pytest.mark.parametrize("origin", ["http://localhost:3000", "https://chat.test"])
def test_a_listed_origin_passes_the_preflight_and_can_read_answers_and_errors(keyless, origin):
    replies = [
        keyless.send("OPTIONS", PATH, headers={"Origin": origin, **PREFLIGHT}),
        keyless.send("POST", PATH, {"messages": HELLO}, {"Origin": origin}),
        keyless.send("POST", PATH, {}, {"Origin": origin}),
    ]
    seen = [(status, headers["Access-Control-Allow-Origin"]) for status, headers, _ in replies]
    assert seen == [(200, origin), (200, origin), (400, origin)]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:3001"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.test:8100", "Host": "rebound.test:8100"},
    ],
    ids=str,
)
def test_any_other_origin_makes_the_server_do_nothing(keyless, headers):
    keyless.engine.say()
    for method, more in (("POST", {"Content-Type": "text/plain"}), ("OPTIONS", PREFLIGHT)):
        status, answered, text = keyless.send(method, PATH, {"messages": HELLO}, {**headers, **more})
        assert (status, answered["Access-Control-Allow-Origin"], "`cors`" in text) == (403, None, True)
    assert keyless.engine.requests == []


def test_its_own_page_may_call_it_by_address_and_with_a_key_by_any_name(keyless, api):
    for server, host in ((keyless, "localhost:9"), (keyless, "[::1]:9"), (keyless, "127.0.0.1"), (api, "gpu.test")):
        assert server.send("POST", PATH, {"messages": HELLO}, {"Origin": f"http://{host}", "Host": host})[0] == 200
