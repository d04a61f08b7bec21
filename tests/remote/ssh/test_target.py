import pytest

from launcher.remote.ssh.target import Target, parse_target


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("gpu1", Target("gpu1")),
        ("ml@gpu1:2222", Target("gpu1", "ml", 2222)),
        ("ssh://ml@gpu1:2222/", Target("gpu1", "ml", 2222)),
        ("ml@corp.example@gpu1", Target("gpu1", "ml@corp.example")),
        ("CORP\\ml@gpu1", Target("gpu1", "CORP\\ml")),
        ("fe80::1%en0", Target("fe80::1%en0")),
        ("[fd00::1]", Target("fd00::1")),
        ("ml@[fd00::1]:22", Target("fd00::1", "ml", 22)),
    ],
)
def test_targets_are_split_into_host_user_and_port(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize("text", ["", "-v", "a b", "$(x)", "a;b@gpu1", "@gpu1", "ml@", "a:", "a:0", "a:65536", "a:ssh"])
def test_what_is_no_destination_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        parse_target(text)
