import pytest

from launcher.bridge.pace import straggler


@pytest.mark.parametrize(
    ("waited", "span", "found"),
    [
        ([12, 1, 13], 30, (1, 12)),
        ([0, 9], 30, (0, 9)),
        ([11, 10, 12], 30, None),  # a slow network makes all wait alike
        ([0, 0, 0, 20], 30, None),  # one rank is fast, and none is slow
        ([0, 2], 2, None),
        ([0], 30, None),
    ],
)
def test_the_straggler_is_the_rank_that_waits_much_less_than_most(waited, span, found):
    assert straggler(waited, span) == found
