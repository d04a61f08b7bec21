import pytest

from launcher.host.system.windows.names import crash_name, name_problem


@pytest.mark.parametrize("path", ["src/train.py", ".gitignore", "console/aux_loss.py", "com10", "a b/é", "x" * 255])
def test_ordinary_names_are_allowed(path):
    assert name_problem(path) is None


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("C:/Windows/x", "':'"),
        ("notes.txt:stream", "':'"),
        ("..\\outside", "'\\\\'"),
        ("what?/a", "'?'"),
        ("line\nbreak", "'\\n'"),
        ("models/aux.py", "AUX"),
        ("Nul .tar.gz/a", "NUL"),
        ("lpt¹", "LPT¹"),
        ("draft./a", "dot or space"),
        (".. /a", "dot or space"),
        ("🙂" * 128, "255"),
    ],
)
def test_a_forbidden_name_gets_its_reason(path, reason):
    assert reason in name_problem(path)


@pytest.mark.parametrize(
    ("code", "name"),
    [(1, None), (0xFFFFFFFF, None), (0xC00000FD, "STATUS_STACK_OVERFLOW"), (0xC0000096, "status 0xC0000096")],
)
def test_only_crashes_have_names(code, name):
    assert crash_name(code) == name
