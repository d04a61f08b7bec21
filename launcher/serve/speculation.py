"""Guessing an answer's next tokens from its own past, so that one trip around the pipeline can check several."""

MOST_DRAFTS = 16  # in one step

# The length of the ending that must have occurred before, and how many tokens are then guessed.
_GUESSES = ((16, 15), (8, 7), (4, 3))


class Drafter:
    """Looks up a sequence's last tokens in the sequence itself."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, because searching a string is fast

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` may only grow from one call to the next."""
        if most <= 0:
            return []
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        for length, count in _GUESSES:
            found = self._text.rfind(self._text[-length:], 0, -1)
            if found >= 0:
                following = tokens[found + length : found + length + count]
                return (following * count)[: min(count, most)]  # if the match is near the end, the text has a period
        return []
