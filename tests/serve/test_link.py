"""What becomes of the server when it idles, and when a stage or the whole of it goes."""

import signal
import time

import pytest

from launcher.contract.victims import is_victim
from launcher.ops.api.check import check_api
from tests.support.models import add_tokenizer, tiny_model
from tests.support.needs import need_module
from tests.support.server import serving
from tests.support.waiting import wait_until

need_module("openai")
need_module("transformers")

import openai  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, about /v1/completions

ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 99_000, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    made = tiny_model("llama", folder, max_position_embeddings=100_000, tie_word_embeddings=False)
    made.lm_head.weight.data[:3] = 0  # special tokens never win, so no answer ends early
    made.save_pretrained(folder)
    add_tokenizer(folder, chat=False)
    return folder


def test_an_idle_server_outlives_the_timeout_and_a_frozen_stage_does_not(model, tmp_path):
    with serving(model, tmp_path, "--timeout=5") as server, server.client() as client:
        time.sleep(7)  # long enough to time out with no heartbeat, or with only one
        assert check_api(server.url, stages=2).ok
        server.ranks[1].send_signal(signal.SIGSTOP)
        with pytest.raises(openai.InternalServerError, match="lost stage 1"):
            client.completions.create(**ENDLESS)
        assert server.ranks[0].wait(60) == 1
        assert is_victim(server.log(0))


def test_a_dead_stage_fails_open_requests_without_waiting_for_the_timeout(model, tmp_path):
    with serving(model, tmp_path, "--timeout=3600", engines=["torch"] * 3) as server, server.client() as client:
        stream = client.completions.create(**ENDLESS, stream=True)
        next(stream)
        server.ranks[1].kill()
        with pytest.raises(openai.APIError, match="the pipeline failed: lost stage"):
            list(stream)
        assert [server.ranks[rank].wait(60) for rank in (0, 2)] == [1, 1]
        assert is_victim(server.log(0))
        assert is_victim(server.log(2))


def test_one_rank_serves_alone_and_tells_its_clients_when_it_is_stopped(model, tmp_path):
    with serving(model, tmp_path, engines=["torch"]) as server, server.client() as client:
        assert check_api(server.url, stages=1).ok
        stream = client.completions.create(**ENDLESS, stream=True)
        next(stream)
        server.ranks[0].terminate()
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
        assert server.ranks[0].wait(60) == 128 + signal.SIGTERM
        assert "Traceback" not in server.log(0)


def test_an_address_other_than_loopback_is_refused_without_a_key(model, tmp_path):
    with serving(model, tmp_path, "--listen=0.0.0.0", engines=["torch"], wait=False) as server:
        wait_until(lambda: server.ranks[0].poll() is not None, "the refusal")
        assert server.log(0).startswith("error: listening on 0.0.0.0 needs an API key; set DDPCTL_API_KEY")
