"""A source names the process that a log belongs to: a rank's number, or a word such as "torchrun"."""

from typing import Optional


def is_rank(source: str) -> bool:
    return source.isdigit()


def rank_of(source: str) -> Optional[int]:
    return int(source) if is_rank(source) else None
