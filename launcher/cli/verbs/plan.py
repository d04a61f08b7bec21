from collections.abc import Iterator
from typing import Any

from launcher.cli.options import Shared, script_options, verb


@verb("plan", takes_a_command=True)
@script_options
def command(shared: Shared, words: tuple[str, ...], **sizes: int | None) -> int:
    """Show what `start` would do, and change no job.

    On Kubernetes it prints the manifests.

    \b
    Example:
      ddpctl plan train.py
    """
    from launcher.cli.terminal import plain

    plan = shared.cluster(words, **sizes).plan()
    if shared.json:
        shared.terminal.data(plan)
    else:
        print(plan["manifests"].rstrip("\n") if "manifests" in plan else plain("\n".join(_lines(plan))))
    return 0


def _lines(plan: dict[str, Any]) -> Iterator[str]:
    import shlex

    master, ranks = plan["master"], plan["ranks"]
    common = {name: value for name, value in ranks[0]["env"].items() if all(r["env"].get(name) == value for r in ranks)}
    yield f"{plan['job']}: world size {plan['world_size']}, master {master['address']} port {master['port']}"
    yield "every rank gets:"
    yield from (f"  {name}={shlex.quote(value)}" for name, value in common.items())
    yield from (f"  {name}=(secret)" for name in plan["secrets"])
    for host in plan["hosts"]:
        if host["address"] is None:
            yield f"\n{host['name']}: takes no rank, and is not needed while the job runs"
            continue
        yield f"\n{host['name']}: {host['address']} on {host['interface']}, in {host['workdir']}"
        for service in plan["services"]:
            if service["host"] == host["name"]:
                yield f"  {service['name']}: {shlex.join(service['command'])}"
        for rank in (ranks[number] for number in host["ranks"]):
            yield f"  rank {rank['rank']}: {shlex.join(rank['command'])}"
            yield from (f"    {name}={shlex.quote(value)}" for name, value in rank["env"].items() if name not in common)
