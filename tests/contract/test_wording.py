import pytest

from launcher.contract import wording


@pytest.mark.parametrize(
    ("function", "value", "text"),
    [
        (wording.spans, [5, 0, 2, 1], "0-2, 5"),
        (wording.ranks, [3], "rank 3"),
        (wording.duration, 0.04, "0s"),
        (wording.duration, 59.7, "1m00s"),
        (wording.duration, 252, "4m12s"),
        (wording.duration, 90000, "1d01h"),
        (wording.size, 999_600, "1.0 MB"),
        (wording.size, 12, "12 B"),
        (
            wording.host_list,
            ["gpu08", "gpu09", "gpu10", "gpu12", "a1", "a2", "mini"],
            "gpu[08-10], gpu12, a1, a2, mini",
        ),
    ],
)
def test_values_read_as_a_person_would_say_them(function, value, text):
    assert function(value) == text
