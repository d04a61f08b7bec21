"""Real gates on loopback, and ranks that use them, with no supervisor."""

import os
import re
import subprocess
import sys

from launcher.bridge.layout import VARIABLE, Layout
from launcher.host.runs.stacks import HOOK_FOLDER
from launcher.host.supervisor.bridge.gate import Gate
from launcher.ops.launch.bridge import make_certificate
from tests.support.sshd import free_port


class Gates:
    """`hosts` has a letter for each rank. Those in `hidden` cannot be dialled. Each host is an island."""

    def __init__(self, folder, hosts, hidden="", services=None):
        self.folder, self.hosts, self.certificate = folder, list(hosts), str(folder / "bridge.pem")
        (folder / "bridge.pem").write_text(make_certificate())
        names = list(dict.fromkeys(hosts))
        self.addresses = {name: ("127.0.0.1", free_port()) for name in names if name not in hidden}
        self.gates = {name: Gate(name, self.addresses, self.certificate, services or {}) for name in names}
        self._attempts = 0

    def layouts(self, peer_timeout=60.0):
        """One for each rank of a new attempt."""
        self._attempts += 1
        islands = [[rank for rank, host in enumerate(self.hosts) if host == name] for name in self.gates]
        shared = (self.certificate, self._attempts, peer_timeout, str(self.folder / "notes.txt"))
        ends = [(host, self.gates[host].local_port, self.gates[host].token) for host in self.hosts]
        return [Layout(self.hosts, self.addresses, islands, *end, *shared) for end in ends]

    def run(self, *args, python=sys.executable, hooks="bridge"):
        """Run a script as every rank. Returns their outputs, if all of them succeed."""
        ranks = []
        for rank, layout in enumerate(self.layouts()):
            env = {
                **os.environ,
                **{VARIABLE: layout.dump(), "DDPCTL_HOOKS": hooks, "PYTHONPATH": HOOK_FOLDER},
                **{"RANK": str(rank), "WORLD_SIZE": str(len(self.hosts)), "OMP_NUM_THREADS": "1"},
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            }
            with open(self.folder / f"{rank}.log", "w") as log:
                ranks.append(subprocess.Popen([python, *map(str, args)], env=env, stdout=log, stderr=log))
        try:
            codes = [rank.wait() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        outputs = [(self.folder / f"{rank}.log").read_text() for rank in range(len(ranks))]
        assert codes == [0] * len(ranks), f"{codes}\n" + "\n".join(outputs)
        return outputs


# Stock DDP. Each rank also trains a model of its own on all the data, to compare with.
TRAIN = """
    import hashlib, sys, torch, torch.distributed as dist

    def train(wrap, rows):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 4000), torch.nn.Tanh(), torch.nn.Linear(4000, 1)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0001, momentum=0.9)
        for batch in torch.arange(5 * 12 * 8.0).sin().view(5, 12, 8):
            optimizer.zero_grad()
            (model(batch[rows]) - batch[rows].sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
        return torch.cat([each.detach().flatten() for each in model.parameters()])

    dist.init_process_group(sys.argv[1] if sys.argv[1:] else "gloo")
    weights = train(torch.nn.parallel.DistributedDataParallel, slice(dist.get_rank(), None, dist.get_world_size()))
    gap = (weights - train(lambda model: model, slice(None))).abs().max().item()
    print("trained", sys.platform, gap, hashlib.sha256(str(weights.tolist()).encode()).hexdigest())
    dist.destroy_process_group()
"""


def assert_trained_as_one_process(result, ranks):
    """Checks a run of TRAIN. Returns each rank's platform."""
    assert result.returncode == 0, result
    lines = sorted(re.findall(r":(\d+)\] trained (\S+) (\S+) (\S+)", result.stdout))
    assert len(lines) == ranks and all(float(gap) < 1e-6 for _, _, gap, _ in lines), result
    # Builds of torch for different systems may round the optimizer's step differently.
    assert len({(line[1], line[3]) for line in lines}) == len({line[1] for line in lines}), result
    return [platform for _, platform, _, _ in lines]
