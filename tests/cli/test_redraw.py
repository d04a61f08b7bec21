import io
import re
import sys

import pexpect
import pytest

from launcher.cli.redraw import RankBars
from tests.support.local import LocalProject


def screen(output):
    """The rows that a terminal shows after this output."""
    rows = []
    for piece in re.split(r"(\x1b\[\d+A\r\x1b\[J)", re.sub(r"\x1b\[(\?7[lh]|[\d;]*m)", "", output)):
        up = re.match(r"\x1b\[(\d+)A", piece)
        rows = rows[: -int(up[1])] if up else rows + piece.splitlines()
    return rows


def test_each_rank_has_one_row_and_a_finished_bar_stays_above():
    stream = io.StringIO()
    bars = RankBars(stream)
    for tag, state in [("a", "train: 1%"), ("b", "train: 2%"), ("a", "train: 100%"), ("a", "eval: 5%")]:
        bars.update(tag, state)
    assert screen(stream.getvalue()) == ["a train: 100%", "a eval: 5%", "b train: 2%"]


@pytest.mark.slow
def test_a_bar_is_redrawn_on_a_terminal_and_is_plain_lines_in_a_pipe(tmp_path):
    script = """
        import os, time, tqdm
        bar = tqdm.tqdm(total=3, mininterval=0)
        while not os.path.exists("go"):
            bar.refresh()
            time.sleep(0.05)
        bar.update(3)
        bar.close()
        print("done", file=bar.fp)
    """
    project = LocalProject(tmp_path, {"t.py": script}, 'hosts = ["local"]')
    env = {**project.env, "TERM": "xterm"}
    child = pexpect.spawn(sys.executable, ["-m", "launcher", "run", "t.py"], cwd=project.path, env=env, timeout=120)
    child.logfile_read = output = io.BytesIO()
    child.expect(r"(?s)0/3.*0/3.*0/3")
    (project.path / "go").touch()
    child.expect(pexpect.EOF)
    child.close()
    rows = [row for row in screen(output.getvalue().decode()) if row.startswith("[local:0]")]
    assert len(rows) == 2, output.getvalue()
    bar, done = rows
    assert "3/3" in bar and done == "[local:0] done"
    piped = project.ddpctl("logs", "--json").stdout
    assert piped.count("0/3") >= 3 and "u001f" not in piped
