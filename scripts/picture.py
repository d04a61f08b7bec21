"""Records docs/run.svg and docs/top.svg from real runs on three namespace hosts. Needs what the tests need.

python -m scripts.picture [run] [top]
"""

import io
import re
import sys
import tempfile
from pathlib import Path

import pexpect
from rich.console import Console
from rich.text import Text

from tests.support.cluster import LabCluster
from tests.support.gpus import OTHER_USER, add_gpus, hosts_file
from tests.support.lab import CHECKOUT

WIDTH, TOP_WIDTH = 100, 124
WORDS = ["run", "-H", "node1,node2,node3", "train.py"]
SCRIPT = """
    import os, time
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or each rank warns that the lab has no DNS
    import torch
    import torch.distributed as dist

    def step(model, batch):
        if len(batch) == 0:
            raise ValueError("batch has 0 rows")
        loss = model(batch).square().mean()
        loss.backward()
        return loss.item()

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    rows = torch.randn(14, 4)[dist.get_rank() :: dist.get_world_size()]
    for number in range(3):
        batch = rows[2 * number : 2 * number + 2]
        print(f"step {number}  loss {step(model, batch):.4f}")
        time.sleep(0.3)
"""
# The GPUs are stand-ins, which show the load that this makes up.
ON_A_GPU = """
    import os, random, time
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
    open(f"/tmp/gpus/{gpu}.{os.getpid()}", "w").close()
    free = random.randint(8000, 50000)
    while True:
        with open(f"/tmp/gpus/load.{gpu}", "w") as load:
            print(f"{free}, {random.choice([35, 60, 80, 92, 97, 99, 100])}", file=load)
        time.sleep(0.7)
"""


def record() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = LabCluster(Path(folder), 3)
        try:
            project = cluster.project({"train.py": SCRIPT}, name="resnet")
            program, *arguments = cluster.command(sys.executable, "-m", "launcher", *WORDS)
            env = cluster.environment({"TERM": "xterm", "NO_COLOR": ""})
            terminal = pexpect.spawn(program, arguments, cwd=project, env=env, dimensions=(50, WIDTH), timeout=120)
            shown = terminal.read().decode()
        finally:
            cluster.down()
    # Of a line that was redrawn, as a progress bar is, only the last state stays on the screen.
    lines = (re.split(r"\r|\x1b\[2K", line)[-1] for line in shown.split("\r\n"))
    return [line for line in lines if "━" not in line]


def picture_of_run() -> list[Text]:
    lines = [line for line in map(Text.from_ansi, record()) if line.plain]
    last_step = max(number for number, line in enumerate(lines) if "  loss " in line.plain[:30])
    outcome = next(number for number, line in enumerate(lines) if not line.plain.startswith("[") and number > last_step)
    gap = Text(f"... {outcome - last_step - 1} lines of tracebacks from three ranks ...", "dim italic")
    return [Text(f"$ ddpctl {' '.join(WORDS)}", "bold"), *lines[: last_step + 1], gap, *lines[outcome:]]


def picture_of_top() -> list[Text]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = LabCluster(Path(folder), 3, same_user=True)
        try:
            project = fill_the_gpus(add_gpus(cluster))
            program, *arguments = cluster.command(sys.executable, "-m", "launcher", "top")
            env = cluster.environment({"TERM": "xterm", "NO_COLOR": ""})
            terminal = pexpect.spawn(program, arguments, cwd=project, env=env, dimensions=(24, TOP_WIDTH), timeout=120)
            for _ in range(14):  # until the graphs are full
                terminal.expect_exact("\x1b[H")
            screen = terminal.before.decode()
            terminal.close(force=True)
        finally:
            cluster.down()
    return [Text.from_ansi(line) for line in screen.rstrip().split("\r\n")]


def fill_the_gpus(cluster: LabCluster) -> Path:
    own, other = (
        cluster.project({"hosts.toml": hosts_file(cluster, user), "train.py": ON_A_GPU}) for user in (None, OTHER_USER)
    )
    for project, words in (
        (own, "start --name resnet --gpus 2 train.py --epochs 90"),
        (other, "sweep --name lr --set lr=0.1,0.03,0.01 train.py --lr {lr}"),
        (own, "start --name llama --gpus 4 --wait train.py"),
        (other, "start --name vit --gpus 2 --wait train.py"),
    ):
        cluster.ddpctl(*words.split(), cwd=project, check=True)
    return own


def main() -> None:
    pictures = {"run": (picture_of_run, WIDTH, "ddpctl"), "top": (picture_of_top, TOP_WIDTH, "ddpctl top")}
    for name in sys.argv[1:] or pictures:
        draw, width, title = pictures[name]
        console = Console(record=True, width=width, file=io.StringIO())
        for line in draw():
            console.print(line)
        picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title=title), flags=re.DOTALL)  # fetches a font
        picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)  # or some viewers drop leading spaces
        (CHECKOUT / f"docs/{name}.svg").write_text(picture)


if __name__ == "__main__":
    main()
