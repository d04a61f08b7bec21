"""logind's settings, written to the format of logind.conf(5)."""

import pytest

from launcher.host.agent.diagnostics import logind

RUNNING = {"run/systemd/seats/seat0": ""}
MAIN = "etc/systemd/logind.conf"


@pytest.mark.parametrize(
    ("files", "kills", "removes_ipc"),
    [
        ({MAIN: "KillUserProcesses=yes"}, False, False),
        (RUNNING, False, True),
        ({**RUNNING, MAIN: "[Login]\n#KillUserProcesses=yes\n#RemoveIPC=no"}, True, False),
        ({**RUNNING, MAIN: "KillUserProcesses = true\n#KillUserProcesses=no"}, True, True),
        ({**RUNNING, MAIN: "RemoveIPC=yes", "usr/lib/systemd/logind.conf.d/a.conf": "RemoveIPC=no"}, False, False),
        ({**RUNNING, MAIN: "KillUserProcesses=yes\nKillExcludeUsers=root ml"}, False, True),
        ({**RUNNING, MAIN: "KillOnlyUsers=ml"}, True, True),
        ({**RUNNING, MAIN: "KillUserProcesses=yes", "var/lib/systemd/linger/ml": ""}, False, False),
    ],
    ids=["no logind", "no file", "built-in", "set", "drop-in", "excluded", "only", "linger"],
)
def test_what_logind_does_at_logout_is_read_from_its_files(tmp_path, files, kills, removes_ipc):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert logind(str(tmp_path), "ml", 1000) == (kills, removes_ipc)
