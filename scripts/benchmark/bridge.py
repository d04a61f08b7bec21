"""The bridge beside native Gloo, on links of 1 Gbit/s."""

import json
from collections.abc import Iterator

from scripts.benchmark.rig import HERE, Row, cluster_of

WORKS = {"large": "100 MB all-reduce", "step": "DDP step, 34 MB of gradients", "tiny": "4-byte all-reduce"}


def beside_gloo(rounds: int) -> Iterator[Row]:
    for hosts in (2, 4):
        with cluster_of(hosts) as cluster:
            for host in cluster.hosts:
                cluster.on(host, "tc qdisc add dev eth0 root tbf rate 1gbit burst 512k latency 50ms", root=True)
            job = '[job]\ncollectives = "bridge"\nenv = { OMP_NUM_THREADS = "1" }'
            files = {"hosts.toml": cluster.hosts_file(job), "job.py": (HERE / "bridge_job.py").read_text()}
            result = cluster.ddpctl("run", "job.py", rounds, cwd=cluster.project(files), check=True, timeout=900)
        medians = json.loads(result.stdout.partition("] medians ")[2].splitlines()[0])
        for name, work in WORKS.items():
            own, gloo = medians[f"bridge {name}"], medians[f"gloo {name}"]
            yield (
                f"Bridge, {hosts} hosts: {work}",
                f"{own * 1000:.2f} ms",
                f"Gloo: {gloo * 1000:.2f} ms",
                f"{own / gloo:.2f}",
            )
        extra = medians["memory"] / 10**6
        yield (
            f"Bridge, {hosts} hosts: a rank's extra memory",
            f"{extra:.0f} MB",
            "the tensor: 100 MB",
            f"{extra / 100:.2f}",
        )
