"""On what this Python really prints."""

import subprocess
import sys
import textwrap

import pytest

from launcher.diagnose.tracebacks import crash_frames, last_exception, shorten


@pytest.fixture
def stderr_of(tmp_path):
    def run(source):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        argv = [sys.executable, "-S", "-X", "faulthandler", tmp_path / "train.py"]
        return subprocess.run(argv, capture_output=True, text=True).stderr

    return run


def chain(first, second):
    return f"try:\n    raise {first}\nfinally:\n    raise {second}"


VICTIM = "RuntimeError('Connection closed by peer')"
NOISY_EXIT = "import atexit\natexit.register(lambda: 1 / 0)\nraise ValueError('real')"


@pytest.mark.parametrize(
    ("source", "summary", "victim"),
    [
        ("raise ValueError('one\\ntwo')", "ValueError: one", False),
        ("assert False", "AssertionError", False),
        ("def f(:", "SyntaxError: invalid syntax", False),
        (f"raise {VICTIM}", "RuntimeError: Connection closed by peer", True),
        ("raise ConnectionResetError(104, 'Connection reset by peer')", "ConnectionResetError: [Errno 104]", False),
        (chain("KeyError(1)", "ValueError(2)"), "ValueError: 2", False),
        (chain("KeyError(1)", VICTIM), "KeyError: 1", False),
        (chain(VICTIM, "ValueError(2)"), "RuntimeError: Connection closed", True),
        (NOISY_EXIT, "ValueError: real", False),
        ("raise ExceptionGroup('tasks', [KeyError(1)])", "ExceptionGroup: tasks", False),
        ("try:\n 1 / 0\nexcept Exception as e:\n raise ExceptionGroup('tasks', [e]) from None", "ZeroDivision", False),
    ],
)
def test_the_exception_that_matters_is_found(stderr_of, source, summary, victim):
    text = stderr_of(source)
    as_torch_tags_it = "".join(f"[rank3]: {line}" for line in text.splitlines(keepends=True))
    for raised in (last_exception(text), last_exception(as_torch_tags_it)):
        assert raised.summary.startswith(summary)
        assert raised.is_victim == victim


def test_a_log_without_a_traceback_has_no_exception():
    assert last_exception("Error: not really\nValueError: nor this\n") is None


def test_the_last_frames_include_the_users_own_however_deep_the_library_goes(stderr_of, tmp_path):
    raised = last_exception(stderr_of("import re\nre.compile('((((')"))
    frames = raised.last_frames(str(tmp_path))
    assert frames[:2] == ('File "train.py", line 2, in <module>', "  re.compile('((((')")
    assert frames[-2].startswith('File "re/_parser.py"')


def test_a_dataloader_error_is_summed_up_by_its_workers_own():
    text = textwrap.dedent("""\
        Traceback (most recent call last):
          File "/v/site-packages/torch/_utils.py", line 7, in reraise
            raise exception
        KeyError: Caught KeyError in DataLoader worker process 0.
        Original Traceback (most recent call last):
          File "data.py", line 3, in __getitem__
            return row["label"]
        KeyError: 'label'
        """)
    assert last_exception(text).summary == "KeyError: 'label'"


def test_a_segfault_has_frames(stderr_of, tmp_path):
    text = stderr_of("import os\ndef step():\n    os.kill(os.getpid(), 11)\nstep()")
    assert crash_frames(text, str(tmp_path)) == (
        'File "train.py", line 4 in <module>',
        'File "train.py", line 3 in step',
    )


def test_paths_lose_what_differs_between_hosts():
    assert shorten(r'File "C:\py\Lib\site-packages\torch\x.py", line 1', "") == r'File "torch\x.py", line 1'
    assert shorten('File "/home/a/job/x.py", line 1', "/home/a/job") == 'File "x.py", line 1'
    assert shorten('File "/home/a/job2/x.py", line 1', "/home/a/job") == 'File "/home/a/job2/x.py", line 1'


def test_the_scripts_own_line_is_shown_beside_the_frames_of_ddpctls_bridge():
    bridge = (
        '  File "/home/a/.ddpctl/lib/d227eb9701d363a51696/launcher/bridge/work.py", line 9, in wait\n    raise it\n'
    )
    own = '  File "/work/t.py", line 15, in <module>\n    dist.barrier()\n'
    raised = last_exception(f"Traceback (most recent call last):\n{own}{bridge * 4}BridgeError: ranks disagree\n")
    assert raised.last_frames("/work")[:3] == (
        'File "t.py", line 15, in <module>',
        "  dist.barrier()",
        'File "launcher/bridge/work.py", line 9, in wait',
    )
