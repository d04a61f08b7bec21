"""Small jobs, local wheels, and ways to set a lab host up badly."""

import json
import os
import shlex
import sys
import sysconfig
import zipfile

from tests.support.needs import need_program

# Debian's own. It has no torch, which keeps the tests that are not about torch quick.
PLAIN_PYTHON = "/usr/bin/python3"

SHOW = """
    import json, os, sys
    print("saw", json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "python": sys.executable}))
"""

ALL_REDUCE = """
    import json, os, sys
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.full([2**16], dist.get_rank() + 1.0)
    dist.all_reduce(total)
    print("saw", json.dumps({"sum": total[-1].item(), "env": dict(os.environ), "python": sys.executable}))
    dist.barrier()
    dist.destroy_process_group()
"""


def plain_project(cluster, rest="", *, script=SHOW, job="", hosts=None, files=None):
    """A job without torch. `rest` follows the [job] table, and `hosts` replaces the list of hosts."""
    need_program(PLAIN_PYTHON)
    hosts = hosts or f"hosts = {json.dumps(cluster.hosts)}"
    text = f'{hosts}\n[defaults]\npython = "{PLAIN_PYTHON}"\n{rest}\n[job]\nscript = "job.py"\n{job}\n'
    return cluster.project({"hosts.toml": text, "job.py": script, **(files or {})})


def gloo_project(cluster, rest=""):
    settings = f'{rest}\n[job]\nscript = "job.py"\nenv = {{ OMP_NUM_THREADS = "1" }}'
    return cluster.project({"hosts.toml": cluster.hosts_file(settings), "job.py": ALL_REDUCE})


def seen(result):
    """What each host's last rank printed after "saw", for a run that ended well."""
    assert result.returncode == 0, result
    lines = (line.partition("] saw ") for line in result.stdout.splitlines())
    return {tag[1:].partition(":")[0]: json.loads(data) for tag, found, data in lines if found}


def summed_over(cluster, project):
    """Runs a `gloo_project`, and checks the sum. Returns the result, the master's address and each host's interface."""
    result = cluster.ddpctl("run", cwd=project)
    ranks, count = seen(result), len(cluster.hosts)
    assert [ranks[host]["sum"] for host in cluster.hosts] == [count * (count + 1) / 2] * count
    interfaces = [ranks[host]["env"]["GLOO_SOCKET_IFNAME"] for host in cluster.hosts]
    return result, ranks["node1"]["env"]["MASTER_ADDR"], interfaces


def doctor(cluster, project, *args):
    result = cluster.ddpctl("doctor", "--json", *args, cwd=project)
    report = result.json()
    assert result.returncode == (0 if report["ok"] else 1), result
    return report


def finding(report, words):
    """The one finding whose message holds `words`."""
    found = [each for each in report["findings"] if words in each["message"]]
    assert len(found) == 1, json.dumps(report["findings"], indent=1)
    assert found[0]["remedy"]
    return found[0]


def errors(report):
    return [each for each in report["findings"] if each["severity"] == "error"]


def measured(report, name):
    return next((each for each in report["measurements"] if each["name"] == name), None)


def at_login(cluster, host, script):
    """Have bash run this in every SSH session."""
    cluster.on(host, f"printf '%s\\n' {shlex.quote(script)} >> .bashrc")


def firewall(cluster, host, *rules):
    """nftables rules for what comes in. The controller and the host's own connections are always let in."""
    need_program("nft")
    always = [f"ip saddr {cluster.lab.lan(0)} accept", "ct direction reply accept"]
    chain = "\n".join(["type filter hook input priority 0", *always, *rules])
    cluster.on(host, "nft -f -", root=True, input=f"table inet trap {{\nchain input {{\n{chain}\n}}\n}}\n")


def throttle(cluster, interface, rate):
    need_program("tc")
    for host in cluster.hosts:
        cluster.on(host, f"tc qdisc replace dev {interface} root tbf rate {rate} burst 32k latency 100ms", root=True)


def wheel(folder, name, version="1.0", files=None):
    """Writes a wheel whose module has a VERSION, unless `files` says what it holds."""
    info = f"{name}-{version}.dist-info"
    contents = {
        **(files or {f"{name}.py": f"VERSION = {version!r}\n"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in contents.items():
            archive.writestr(path, text)


def torch_wheel(folder):
    """Hosts have no index to fetch torch from, so this one points at the real torch of the tests' own Python."""
    wheel(folder, "torch", "2.13.0", {"real_torch.pth": sysconfig.get_path("purelib") + "\n"})


def give_uv(cluster, host, folder=".local/bin"):
    """Where its installers put it, which is not on the PATH of an SSH command."""
    uv = need_program("uv", os.path.dirname(sys.executable))
    cluster.on(host, f"mkdir -p {folder} && ln -s {uv} {folder}/uv")
