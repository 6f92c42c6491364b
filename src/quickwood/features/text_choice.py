"""Learns the `Text` features of a column of free text.

A training row never sees its own target: its scores come from a model of the other folds.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.data.values import Values
from quickwood.features import tokens
from quickwood.features.ridge import LANES, Goals, SparseRows, fit_lanes, freedom_by_effect
from quickwood.features.text import Text, texts_of
from quickwood.features.tokens import TextBlock, Vocabulary, weigh
from quickwood.runtime.arrays import Array, Float32s, Floats, Int32s, Int64s, Ints, dot
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks

N_FOLDS = LANES - 1  # The last lane learns from every fold, and is the model that is kept.
STUDIED_CHARACTERS = 24_000_000  # Bounds the memory. Other texts are scored as new ones are.
_MOST_TOKENS, _MOST_WEIGHTS = 1 << 18, 1 << 21
_MOST_SCORES = 32
_MOST_WORDS = 8
_PENALTY = 1.0
# In standard errors. A word is the best of thousands, so it has the higher bar.
_SCORE_EVIDENCE, _WORD_EVIDENCE = 3.5, 5.0


class Aims(NamedTuple):
    """What the scores predict."""

    values: Floats  # (scores, rows). 1 or -1 for a class, and a standardised number otherwise.
    labels: tuple[str, ...]
    are_classes: bool


def aims_of(targets: Floats, classes: Sequence[Array], weights: Floats) -> Aims:
    """A score for each target or class, the commonest classes first if there are too many."""
    aims: list[tuple[Array, str]] = []
    for number, target in enumerate(targets.T[:_MOST_SCORES]):
        suffix = f"target {number}" if targets.shape[1] > 1 else ""
        if not classes:
            # Scaled first, as the squares of huge targets would overflow.
            target = target / (np.abs(target).max() or 1.0)
            target = target - np.average(target, weights=weights)
            spread = np.sqrt(np.average(target * target, weights=weights)) or 1.0
            aims.append((target / spread, suffix))
        elif len(classes[number]) <= 2:
            aims.append((2 * target - 1, suffix))
        else:
            counts = np.bincount(target.astype(np.intp))
            for code in np.sort(np.argsort(-counts, kind="stable")[:_MOST_SCORES]):
                label = f"{classes[number][code]} {suffix}".strip()
                aims.append((np.where(target == code, 1, -1).astype(np.int8), label))
    values, labels = zip(*aims[:_MOST_SCORES], strict=True)
    return Aims(np.array(values, np.float32), labels, bool(classes))


class Texts(NamedTuple):
    """A column's distinct texts, in order of first use whichever container it came in."""

    distinct: list[str]
    of_row: Ints  # -1 where it is missing.

    @classmethod
    def of(cls, values: Values) -> "Texts":
        levels, firsts = np.unique(values.data, return_index=True)
        used = [level for level in levels[np.argsort(firsts)].tolist() if level >= 0]
        texts = texts_of([values.levels[level] for level in used])
        present = [level for level, text in zip(used, texts, strict=True) if text is not None]
        numbers = np.full(len(values.levels) + 1, -1)
        numbers[present] = np.arange(len(present))
        return cls([text for text in texts if text is not None], numbers[values.data])

    def checksum(self, targets: Floats) -> int:
        lengths = np.array([len(text.strip()) for text in self.distinct] + [-1], "<i8")
        return zlib.crc32(
            lengths[self.of_row].tobytes(), zlib.crc32(targets.astype("<f8").tobytes())
        )


@kernel
def _weigh_texts(
    vocabulary: Vocabulary, block: TextBlock, start: Int64s, numbers: Int32s, amounts: Float32s,
    lengths: Floats,
) -> None:  # fmt: skip
    """Append the block's texts to sparse rows. `start[0]` is where they begin."""
    for index in range(len(block.start) - 1):
        at = start[index]
        count, lengths[index] = weigh(vocabulary, block, index, numbers[at:], amounts[at:])
        start[index + 1] = at + count


class TextStudy:
    """One column's tokens, from which its feature can be learned on any of the rows."""

    def __init__(self, source: int, texts: Texts, n_scores: int, n_threads: int) -> None:
        self._source, self._n_threads = source, n_threads
        order = np.random.default_rng(0).permutation(len(texts.distinct))
        sizes = np.fromiter(map(len, texts.distinct), np.int64)[order]
        n_studied = max(1, int(np.searchsorted(np.cumsum(sizes), STUDIED_CHARACTERS)))
        # The studied texts come first.
        distinct = [texts.distinct[index] for index in order.tolist()]
        self._studied, self._others = distinct[:n_studied], distinct[n_studied:]
        self._text_of_row = np.append(np.argsort(order), -1)[texts.of_row]
        ranges = list(tokens.block_ranges(self._studied))
        self._keys, self._counts = self._common_keys(ranges, n_scores)
        vocabulary = tokens.make_vocabulary(self._keys, self._counts, n_studied)
        size = int(self._counts.sum()) + 1  # `weigh` writes a token before it drops it.
        self._rows = SparseRows(
            np.zeros(n_studied + 1, np.int64), np.zeros(size, np.int32), np.empty(size, np.float32)
        )
        self._lengths = np.empty(n_studied)
        start, numbers, amounts = self._rows
        for part in ranges:
            block = tokens.make_block(self._studied[part])
            _weigh_texts(
                vocabulary, block, start[part.start :], numbers, amounts, self._lengths[part]
            )
        places = np.flatnonzero((self._keys & 3 == tokens.WORD)[numbers[:-1]])
        self._word_uses = numbers[places], np.searchsorted(start, places, "right") - 1

    def _common_keys(self, ranges: list[slice], n_scores: int) -> tuple[Int32s, Int32s]:
        def keys_of(index: int, _: int) -> Int32s:
            return tokens.keys_of(self._studied[ranges[index]])

        every = np.concatenate(run_tasks(keys_of, len(ranges), self._n_threads))
        every.sort()
        firsts = np.flatnonzero(np.append(len(every) > 0, every[1:] != every[:-1]))
        counts = np.diff(firsts, append=len(every))
        most = min(_MOST_TOKENS, _MOST_WEIGHTS // n_scores)
        kept = np.sort(np.argsort(-counts, kind="stable")[:most])
        return every[firsts[kept]], counts[kept].astype(np.int32)

    def learn(
        self,
        aims: Aims,
        weights: Floats,
        folds: Ints,
        wanted: Ints | slice,
        most_words: int = _MOST_WORDS,
    ) -> tuple[Text, Floats]:
        """The feature, and its values for the `wanted` rows, of shape (width, rows).

        A row with no weight feeds nothing, and is scored as a new row is.
        """
        n_studied, text_of_row = len(self._studied), self._text_of_row
        rows = np.flatnonzero((weights > 0) & (text_of_row >= 0) & (text_of_row < n_studied))
        texts, cells = text_of_row[rows], text_of_row[rows] * LANES + folds[rows]
        weights = weights[rows] / (weights[rows].mean() if len(rows) else 1.0)

        def by_lane(amounts: Floats) -> Floats:
            """For each text, the sums without each fold, and then the whole sum."""
            sums = np.bincount(cells, amounts, n_studied * LANES).reshape(-1, LANES)
            # Not the total less one fold, whose last bits would keep a trace of that fold.
            return np.column_stack([np.delete(sums, lane, 1).sum(axis=1) for lane in range(LANES)])

        totals = by_lane(weights)

        def fit_score(score: int, _: int) -> tuple[float, Float32s, Floats, Floats]:
            sums = by_lane(weights * aims.values[score, rows])
            goals, bases = _goals(sums, totals, aims.are_classes)
            problem = self._rows, len(self._keys), goals
            # A plain model and one that favours telling tokens err differently: take their mean.
            first, second = fit_lanes(*problem), fit_lanes(*problem, freedom_by_effect(*problem))
            model, scores = (first[0][:, -1] + second[0][:, -1]) / 2, (first[1] + second[1]) / 2
            scores += bases
            return bases[-1], model, scores[:, -1].copy(), scores.ravel()[cells]

        bases, models, as_new, out_of_fold = zip(
            *run_tasks(fit_score, len(aims.labels), self._n_threads), strict=True
        )
        numbers = self._telling_words(texts, aims.values[:, rows], weights)[:most_words]
        feature = Text(
            (self._source,), self._keys, self._counts, n_studied, np.column_stack(models).ravel(),
            np.array(bases), aims.labels, tuple(map(self._word, numbers)), numbers, 0,
        )  # fmt: skip
        values = self._by_text(feature, np.array(as_new), text_of_row[wanted])[:, text_of_row]
        values[: len(models), rows] = out_of_fold
        return feature, values[:, wanted]

    def _by_text(self, feature: Text, scores: Array, wanted: Ints) -> Float32s:
        """The feature's values for the studied texts, the `wanted` others, and lastly a gap."""
        n_studied, n_scores = len(self._studied), len(scores)
        values = np.zeros((feature.width, n_studied + len(self._others) + 1), np.float32)
        values[:n_scores, :n_studied], values[n_scores, :n_studied] = scores, self._lengths
        words, users = self._word_uses
        for column, number in enumerate(feature.word_numbers, n_scores + 1):
            values[column, users[words == number]] = 1
        others = np.unique(wanted[wanted >= n_studied])
        texts = [self._others[index] for index in (others - n_studied).tolist()]
        values[:, others], values[:, -1] = feature.describe(texts, self._n_threads).T, np.nan
        return values

    def _telling_words(self, texts: Ints, aims: Floats, weights: Floats) -> Int32s:
        """The numbers of the words whose presence moves some aim beyond doubt, best first."""
        (words, users), n_texts, n_tokens = self._word_uses, len(self._studied), len(self._keys)
        best, by_text = np.zeros(n_tokens), np.bincount(texts, weights / weights.sum(), n_texts)
        for aim in aims if len(texts) else ():
            # Summed by text, as rows with the same text are no independent evidence about a word.
            sums = np.bincount(texts, weights * (aim - np.average(aim, weights=weights)), n_texts)
            own, own_squares = (np.bincount(words, one[users], n_tokens) for one in (sums, sums**2))
            shares = np.bincount(words, by_text[users], n_tokens)
            noise = (1 - shares) ** 2 * own_squares + shares**2 * (dot(sums, sums) - own_squares)
            best = np.maximum(best, np.abs(own) / np.sqrt(np.maximum(noise, 1e-9)))
        telling = np.flatnonzero(best > _WORD_EVIDENCE)
        return telling[np.argsort(-best[telling], kind="stable")].astype(np.int32)

    def _word(self, number: int) -> str:
        words, users = self._word_uses
        return tokens.word_with_key(
            self._studied[users[np.argmax(words == number)]], self._keys[number]
        )


def _goals(sums: Floats, totals: Floats, are_classes: bool) -> tuple[Goals, Floats]:
    """The ridge's goals and the lanes' means, from each text's weighted aim and its weight."""
    bases = sums.sum(axis=0) / np.maximum(totals.sum(axis=0), 1e-300)
    means = sums / np.maximum(totals, 1e-300)
    # A text of one class may score beyond its target for free, as in a support vector machine.
    lowest = np.where(are_classes & (means == 1), 0, -np.inf)
    highest = np.where(are_classes & (means == -1), 0, np.inf)
    arrays = means - bases, totals / _PENALTY, lowest, highest
    return Goals(*(array.astype(np.float32) for array in arrays)), bases


def is_telling(values: Floats, aims: Aims, weights: Floats) -> bool:
    """Whether some out-of-fold score agrees with its aim by more than chance would have it."""
    rows = np.flatnonzero(~np.isnan(values[0]))
    weights = weights[rows] / weights.max()
    for score, aim in zip(values[:, rows], aims.values[:, rows], strict=False):
        score, aim = (one - np.average(one, weights=weights) for one in (score, aim))
        products = weights * score * aim
        # Two rows that share tokens each enter the other's score, which doubles the variance.
        if products.sum() > _SCORE_EVIDENCE * np.sqrt(2 * dot(products, products)):
            return True
    return False
