"""Cuts text in any script into tokens: words, pairs of words, and runs of 3 and 4 characters.

A token is known by its key, a hash whose two lowest bits give its sort. Saved models hold keys, so
nothing here may change what key a token gets.
"""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.runtime.arrays import Float32s, Int32s, Int64s
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw

WORD, PAIR, RUN = 1, 2, 3
_SPACE, _LETTER, _ALONE = range(3)
_BLANK = 32
_BLOCK_CHARACTERS = 1 << 18


class TextBlock(NamedTuple):
    """Some texts, end to end, and the room to cut the longest of them."""

    characters: Int32s
    start: Int64s
    seen: Int32s  # A hash table of the keys of one text.
    keys: Int32s


class Vocabulary(NamedTuple):
    """The tokens that a model knows, each with a number and a weight for its rarity."""

    slots: Int64s  # A hash table of `key << 32 | number`, with 0 in empty slots.
    rarity: Float32s  # The last is that of every unknown token.


def folded(text: str) -> str:
    """The text with one spelling for capitals, accents, ligatures and wide letters."""
    return unicodedata.normalize("NFKC", text).casefold()


def make_block(texts: Sequence[str]) -> TextBlock:
    texts = list(map(folded, texts))
    lengths = list(map(len, texts))
    encoded = bytearray("".join(texts).encode("utf-32-le", "surrogatepass"))
    most = 4 * max(lengths) + 4  # See `_cut`.
    return TextBlock(
        np.frombuffer(encoded, np.int32),
        np.array([0, *itertools.accumulate(lengths)], np.int64),
        np.empty(2 * most, np.int32),
        np.empty(most, np.int32),
    )


def block_ranges(texts: Sequence[str]) -> Iterator[slice]:
    """Ranges of the texts that are each small enough for a block."""
    start, size = 0, 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= _BLOCK_CHARACTERS or stop == len(texts):
            yield slice(start, stop)
            start, size = stop, 0


@inline
def _sort_of(code: int) -> int:
    """Signs, and the characters of scripts that have no spaces, are each a word `_ALONE`."""
    if code < 0xC0:
        if 97 <= code <= 122 or 48 <= code <= 57:
            return _LETTER
        return _SPACE if code <= _BLANK or 0x7F <= code <= 0xA0 else _ALONE
    is_alone = (
        0x0E00 <= code < 0x10A0  # Thai, Lao, Tibetan and Burmese.
        or 0x1780 <= code < 0x1800  # Khmer.
        or 0x200E <= code < 0x2C00  # Punctuation and symbols.
        or 0x2E00 <= code < 0xA4D0  # Chinese and Japanese.
        or 0xFE00 <= code < 0xFE70  # Variation selectors.
        or code >= 0x1F000  # Emoji, and rare Chinese characters.
        or code in (0x060C, 0x061B, 0x061F, 0x06D4, 0x0964, 0x0965)  # Arabic and Indic stops.
    )
    return _ALONE if is_alone else _LETTER


@inline
def _next_word(text: Int32s, position: int) -> tuple[int, int, int]:
    """The start, the end and the hash of the first word from here. It is empty if none is left."""
    while position < len(text) and _sort_of(text[position]) == _SPACE:
        position += 1
    start, bits = position, 0
    while position < len(text):
        sort = _sort_of(text[position])
        if sort != _LETTER and position > start:
            break
        bits, position = draw(bits, text[position]), position + 1
        if sort == _ALONE:
            break
    return start, position, bits


@inline
def _key(bits: int, sort: int) -> int:
    return bits & 0x7FFFFFFC | sort


@inline
def _add_key(seen: Int32s, keys: Int32s, count: int, key: int) -> int:
    """Append the key unless the text has had it before, and return the new count."""
    slot = key * len(seen) >> 31
    while seen[slot] != 0:
        if seen[slot] == key:
            return count
        slot = slot + 1 if slot + 1 < len(seen) else 0
    seen[slot], keys[count] = key, key
    return count + 1


@subroutine
def _cut(block: TextBlock, index: int) -> tuple[int, int]:
    """Put one text's distinct keys in `block.keys`: at most four for each character, and four.

    Returns their count and the text's length, in which white space counts once between words.
    """
    text, keys = block.characters[block.start[index] : block.start[index + 1]], block.keys
    seen = block.seen[: 8 * len(text) + 8]
    for slot in range(len(seen)):
        seen[slot] = 0
    count, previous = 0, 0
    start, stop, bits = _next_word(text, 0)
    while stop > start:
        count = _add_key(seen, keys, count, _key(bits, WORD))
        if previous:
            count = _add_key(seen, keys, count, _key(draw(previous, bits >> 1), PAIR))
        previous = bits
        start, stop, bits = _next_word(text, stop)
    # The text is read as if it had a space at each end. `last` has 21 bits for each character.
    last, length = _BLANK, 0
    for position in range(len(text) + 1):
        is_blank = position == len(text) or _sort_of(text[position]) == _SPACE
        if is_blank and last & 0x1FFFFF == _BLANK:
            continue
        code: Any = _BLANK if is_blank else np.int64(text[position])
        if length >= 1:
            count = _add_key(seen, keys, count, _key(draw(last & (1 << 42) - 1, code), RUN))
        if length >= 2:
            count = _add_key(seen, keys, count, _key(draw(last, code), RUN))
        last, length = (last & (1 << 42) - 1) << 21 | code, length + 1
    return count, max(length - 1, 0)


@kernel
def _list_keys(block: TextBlock, out: Int32s) -> int:
    total = 0
    for index in range(len(block.start) - 1):
        count, _ = _cut(block, index)
        for place in range(count):
            out[total + place] = block.keys[place]
        total += count
    return total


def most_tokens(block: TextBlock) -> int:
    return 4 * (len(block.characters) + len(block.start))


def keys_of(texts: Sequence[str]) -> Int32s:
    """The keys of all the texts, each once for every text that has it."""
    block = make_block(texts)
    keys = np.empty(most_tokens(block), np.int32)
    return keys[: _list_keys(block, keys)].copy()


@inline
def _slot_of(slots: Int64s, key: int) -> int:
    slot = key >> 2 & len(slots) - 1
    while slots[slot] != 0 and slots[slot] >> 32 != key:
        slot = slot + 1 & len(slots) - 1
    return slot


@kernel
def _fill_slots(keys: Int32s, slots: Int64s) -> None:
    for number in range(len(keys)):
        slots[_slot_of(slots, keys[number])] = np.int64(keys[number]) << 32 | number


def make_vocabulary(keys: Int32s, counts: Int32s, n_texts: int) -> Vocabulary:
    """Index the keys, and rate their rarity. `counts` says how many of the texts have each."""
    slots = np.zeros(2 << len(keys).bit_length(), np.int64)
    _fill_slots(np.array(keys, np.int32), slots)
    rarity = 1 + np.log((1 + n_texts) / np.concatenate([counts, [1]]))
    return Vocabulary(slots, rarity.astype(np.float32))


@subroutine
def weigh(
    vocabulary: Vocabulary, block: TextBlock, index: int, numbers: Int32s, amounts: Float32s
) -> tuple[int, int]:
    """Write the numbers and amounts of a text's known tokens. Returns their count and its length.

    An amount is the token's rarity, scaled so that the runs of characters have half of the text's
    squared length of 1, and the words and pairs the other half.
    """
    (n_keys, length), slots, rarity = _cut(block, index), vocabulary.slots, vocabulary.rarity
    count, n_wordy, wordy_squares, run_squares = 0, 0, 0.0, 0.0
    for place in range(n_keys):
        key = block.keys[place]
        entry = slots[_slot_of(slots, key)]
        number = entry & 0xFFFFFFFF if entry else len(rarity) - 1
        numbers[count], amounts[count] = number, rarity[number]
        count += entry != 0
        if key & 3 == RUN:
            run_squares += rarity[number] * rarity[number]
        else:
            wordy_squares += rarity[number] * rarity[number]
            n_wordy = count
    wordy_scale, run_scale = 1 / np.sqrt(2 * wordy_squares), 1 / np.sqrt(2 * run_squares)
    for place in range(count):
        amounts[place] *= wordy_scale if place < n_wordy else run_scale
    return count, length


@kernel
def _find_word(text: Int32s, key: int) -> int:
    start, stop, bits = _next_word(text, 0)
    while stop > start and _key(bits, WORD) != key:
        start, stop, bits = _next_word(text, stop)
    return start << 32 | stop


def word_with_key(text: str, key: int) -> str:
    """The word of this text that has the key."""
    start, stop = divmod(_find_word(make_block([text]).characters, int(key)), 1 << 32)
    return folded(text)[start:stop]
