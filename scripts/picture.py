"""Records docs/run.svg from a real run on three namespace hosts. Needs what the tests need.

python -m scripts.picture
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
from tests.support.lab import CHECKOUT

WIDTH = 100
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


def main() -> None:
    lines = [line for line in map(Text.from_ansi, record()) if line.plain]
    last_step = max(number for number, line in enumerate(lines) if "  loss " in line.plain[:30])
    outcome = next(number for number, line in enumerate(lines) if not line.plain.startswith("[") and number > last_step)
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    gap = Text(f"... {outcome - last_step - 1} lines of tracebacks from three ranks ...", "dim italic")
    for line in (Text(f"$ ddpctl {' '.join(WORDS)}", "bold"), *lines[: last_step + 1], gap, *lines[outcome:]):
        console.print(line)
    picture = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="ddpctl"), flags=re.DOTALL)  # fetches a font
    (CHECKOUT / "docs/run.svg").write_text(picture)


main()
