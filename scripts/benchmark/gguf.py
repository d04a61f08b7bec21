"""A GGUF model on two hosts: ddpctl beside the same programs started by hand, with no tunnel between them."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial

from scripts.benchmark.rig import Row, Timing, cluster_of, interleaved
from tests.support import llama
from tests.support.cluster import LabCluster
from tests.support.waiting import wait_until

PORTS = {"ddpctl": 8100, "by hand": 8101}
_GREEDY = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
# The request, and the tokens that it takes.
WORK = {
    "one answer of 128 tokens": ({"prompt": "Once upon a time", "n_predict": 128}, 128),
    "4 answers of 48 tokens at once": ({"prompt": ["One day", "The sea", "A dog", "In Rome"], "n_predict": 48}, 192),
    "a prompt of 256 tokens": ({"prompt": list(range(1000, 1256)), "n_predict": 1}, 256),
}


def beside_llama_cpp(rounds: int) -> Iterator[Row]:
    if not (llama.WITH_RPC / "ggml-rpc-server").exists():
        yield "GGUF", "not measured", f"first run scripts/build_llama.sh {llama.WITH_RPC.parent}", ""
        return
    with cluster_of(2) as cluster, contextlib.ExitStack() as stack:
        llama.real_gguf(cluster.home(1) / "model.gguf")
        layers = dict.fromkeys(cluster.hosts, "layers = 15")
        text = llama.hosts_file(llama.WITH_RPC, "~/model.gguf", layers, "max_context = 1024")
        ddpctl = stack.enter_context(llama.started(cluster, cluster.project({"hosts.toml": text})))
        commands = [rank["command"] for rank in ddpctl("plan", "--json").json()["ranks"]]
        server, worker = (words[words.index("--") + 1 :] for words in commands)
        address = cluster.address(2)
        stack.enter_context(_running(cluster, 2, [*worker, "--host", address, "--port", "50052"]))
        wait_until(lambda: cluster.on(2, "ss -Hltn sport = 50052").stdout)
        server[server.index("--port") + 1] = str(PORTS["by hand"])
        stack.enter_context(_running(cluster, 1, [server[0], "--rpc", f"{address}:50052", *server[1:]]))
        wait_until(lambda: cluster.on(1, f"ss -Hltn sport = {PORTS['by hand']}").stdout)
        wait_until(lambda: llama.request(cluster, 1, "/health", port=PORTS["by hand"])[0] == 200)
        for work, (body, tokens) in WORK.items():
            timings = interleaved({name: partial(_ask, cluster, port, body) for name, port in PORTS.items()}, rounds)
            own, other = (tokens / timings[name].seconds for name in PORTS)
            yield (
                f"GGUF on 2 hosts, {work}",
                f"{own:.1f} tokens/s",
                f"by hand: {other:.1f} tokens/s",
                f"{own / other:.2f}",
            )


@contextlib.contextmanager
def _running(cluster: LabCluster, host: int, argv: Sequence[str]) -> Iterator[None]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(cluster.command_on(host, *argv, "--threads", "1"), **quiet):
        try:
            yield
        finally:
            for process in cluster.processes(host):
                if process.command == " ".join([*argv, "--threads", "1"]):
                    process.kill()


def _ask(cluster: LabCluster, port: int, body: dict[str, object]) -> Timing:
    """Takes the server's own timing, which leaves out the start of the client."""
    status, reply, _ = llama.request(cluster, 1, "/completion", {**_GREEDY, **body}, port=port)
    assert status == 200, reply
    timings = [each["timings"] for each in (reply if isinstance(reply, list) else [reply])]
    return Timing(max(each["prompt_ms"] + each["predicted_ms"] for each in timings) / 1000, 0)
