import os
import sys
import threading

from launcher.host import system
from launcher.host.runs.rundir import RunDir
from launcher.host.supervisor.child import Child
from launcher.host.supervisor.recorder import Recorder


def test_a_ranks_last_words_are_recorded_while_its_log_is_stuck_on_the_disk(tmp_path):
    run = RunDir(system.current(), str(tmp_path))
    os.mkdir(run.logs)
    recorder, writing, disk = Recorder(run, 2**20, []), threading.Event(), threading.Event()
    recorder.open_log("0").write = lambda *_: writing.set() or disk.wait(60)
    child = Child(recorder, "0", lambda: None)
    code = "import os, time\nos.write(2, b'no room\\n')\nwhile not os.path.exists('go'): time.sleep(0.01)\nexit(1)"
    child.start([sys.executable, "-c", code], str(tmp_path), os.environ, 0)
    assert writing.wait(60)
    (tmp_path / "go").touch()
    assert child.finished.wait(60)
    disk.set()
    assert (child.exited.code, child.exited.stderr) == (1, "no room\n")
