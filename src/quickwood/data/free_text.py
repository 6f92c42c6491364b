"""Tells free text, such as reviews and titles, from categories and ids."""

import re
from collections.abc import Sequence

import numpy as np

from quickwood.runtime.arrays import Array, Ints

_FEWEST_TEXTS, _RARE_ROWS, _RARE_SHARE = 30, 20, 0.05
_PIECES = re.compile(r"[0-9A-Za-z\u00c0-\U0010ffff]+")
_PART_OF_WORD = re.compile(r"[A-Za-z]{2}|[^\x00-\xbf\d]")  # Two letters, or one beyond ASCII.


def is_like_text(levels: Sequence[object] | Array, counts: Ints) -> bool:
    """Whether levels with these counts of rows are made of words, and too varied for categories."""
    used = np.flatnonzero(counts)
    if len(used) < _FEWEST_TEXTS or counts[counts < _RARE_ROWS].sum() < _RARE_SHARE * counts.sum():
        return False
    return is_wordy([str(levels[index]) for index in used[:: 1 + len(used) // 500].tolist()])


def is_wordy(texts: Sequence[str]) -> bool:
    """Ids and codes are not: they are short, have digits in them, or are one word and a number."""
    sample = [text[:200] for text in texts[:: 1 + len(texts) // 1000]]
    if not _PART_OF_WORD.search(" ".join(sample)):
        return False
    wordings = [[piece for piece in _PIECES.findall(text) if _is_word(piece)] for text in sample]
    if np.mean([len(words) for words in wordings]) >= 2:
        return True
    long = [" ".join(words) for words in wordings if len(" ".join(words).encode()) > 3]
    return 2 * len(long) >= len(sample) and len(set(long)) >= _FEWEST_TEXTS // 2


def _is_word(piece: str) -> bool:
    """Scripts with no spaces run their words and numbers together."""
    return len(piece) > 1 and (piece.isalpha() or not piece.isascii())
