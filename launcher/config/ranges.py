"""Host ranges: `gpu[01-04]`, `gpu[1,3,5-7]`, `rack[1-2]n[1-8]`."""

import itertools
import math
import re

from launcher.config.values import Invalid, show

MAX_HOSTS = 1024

# Brackets with a colon in them hold an IPv6 address.
_RANGE = re.compile(r"\[([^\[\]:]*)\]")


def split(typed: str) -> list[str]:
    """The entries of `a,gpu[1,3],b`. Empty ones are dropped."""
    entries = re.findall(r"(?:\[[^\[\]]*\]|[^,])+", typed)
    return [entry.strip() for entry in entries if entry.strip()]


def expand(pattern: str) -> list[str]:
    """The names that a pattern stands for, in order. They are counted before any is made."""
    pieces = _RANGE.split(pattern)
    literals, groups = pieces[::2], [_spans(pattern, group) for group in pieces[1::2]]
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*:[^\[\]]*\]", "", " ".join(literals))):
        raise Invalid(f"{show(pattern)} has an unmatched bracket", "write a range as gpu[01-04]")
    count = math.prod(sum(span.stop - span.start for span, _ in spans) for spans in groups)
    if count > MAX_HOSTS:
        raise Invalid(f"{show(pattern)} stands for more hosts than the limit of {MAX_HOSTS}", "narrow the range")
    choices = [[str(number).zfill(width) for span, width in spans for number in span] for spans in groups]
    return [
        "".join(literal + number for literal, number in zip(literals, (*numbers, ""), strict=True))
        for numbers in itertools.product(*choices)
    ]


def _spans(pattern: str, group: str) -> list[tuple[range, int]]:
    spans = []
    for part in group.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,30})\s*(?:[-\u2013]\s*([0-9]{1,30})\s*)?", part)
        if not found:
            raise Invalid(f"{show(pattern)} has a range that is not numbers", "write it as gpu[01-04] or gpu[1,3,5-7]")
        first, last = found[1], found[2] or found[1]
        if int(first) > int(last):
            raise Invalid(f"{show(pattern)} has a range that runs backwards", f"write [{last}-{first}]")
        if last.startswith("0") and len(last) > len(first):
            raise Invalid(f"{show(pattern)} pads only one end of a range", f"write [{first.zfill(len(last))}-{last}]")
        spans.append((range(int(first), int(last) + 1), len(first)))
    return spans
