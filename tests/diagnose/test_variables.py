import pytest

from launcher.config.model import Host, Program
from launcher.diagnose.variables import unexpanded


@pytest.mark.parametrize(
    ("program", "env", "named"),
    [
        (Program("t.py"), {"LD_LIBRARY_PATH": "/a:~/lib"}, ["~"]),
        (Program("t.py"), {"CACHE": "${HOME}/c", "PRICE": "$5 or ~/2"}, ["${HOME}"]),
        (Program("t.py", args=("--out=$HOME/out", "$LOCAL_RANK", "${model.size}")), {}, ["$HOME", "$LOCAL_RANK"]),
        (Program(command=("sh", "-c"), args=("echo $HOME",)), {}, []),
    ],
)
def test_only_what_was_written_for_a_shell_that_is_not_there_is_named(program, env, named):
    findings = unexpanded([Host("a", "a", program, env=env)])
    assert [finding.message.partition(" holds ")[2].partition(",")[0] for finding in findings] == named
