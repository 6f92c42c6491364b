"""What a text says about the target: linear scores of its tokens, its length and telling words."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from quickwood.data.schema import Column
from quickwood.data.values import Values, as_level
from quickwood.features.feature import ColumnFeature, ReadArray
from quickwood.features.tokens import (
    TextBlock,
    Vocabulary,
    block_ranges,
    make_block,
    make_vocabulary,
    weigh,
)
from quickwood.runtime.arrays import Array, Float32s, Floats, Int32s
from quickwood.runtime.cached import cached_property
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph


class _Scorer(NamedTuple):
    vocabulary: Vocabulary
    weights: Float32s
    base_scores: Floats
    word_numbers: Int32s


@kernel
def _describe(scorer: _Scorer, block: TextBlock, amounts: Float32s, out: Floats) -> None:
    """Write each text's scores, length and words into its row of `out`, which starts as zeros."""
    n_scores, words = len(scorer.base_scores), scorer.word_numbers
    numbers = block.keys  # Each key is read before a number takes its place.
    for index in range(len(block.start) - 1):
        row = out[index * (n_scores + 1 + len(words)) :]
        count, row[n_scores] = weigh(scorer.vocabulary, block, index, numbers, amounts)
        for score in range(n_scores):
            total = scorer.base_scores[score]
            for place in range(count):
                total += amounts[place] * scorer.weights[numbers[place] * n_scores + score]
            row[score] = total
        for word in range(len(words)):
            is_there = False
            for place in range(count):
                is_there |= numbers[place] == words[word]
            row[n_scores + 1 + word] = is_there


def texts_of(levels: Sequence[Any] | Array) -> list[str | None]:
    """Each level as text, such as a number among the sentences, or None if it is missing."""
    plain = [level if type(level) is str else as_level(level) for level in levels]
    return [level if level is None else str(level) for level in plain]


@dataclasses.dataclass(frozen=True, eq=False)
class Text(ColumnFeature):
    """A text column as a score for each of the `labels`, its length, and 1 or 0 for each word.

    A score is its base score plus each token's amount times its weight. `text_choice.py` learns
    the weights and chooses the words.
    """

    kind = "text"
    learns_target = reads_text = True

    keys: Int32s  # Of the known tokens, ascending. A token's number is its place here.
    counts: Int32s  # How many of the `n_texts` that were studied have each token.
    n_texts: int
    weights: Float32s  # (tokens, scores), flat.
    base_scores: Floats
    labels: tuple[str, ...]  # The class or target of each score, which is empty for a lone one.
    words: tuple[str, ...]
    word_numbers: Int32s
    checksum: int  # Of the training rows' texts and targets, by which that table is recognised.

    @property
    def width(self) -> int:
        return len(self.labels) + 1 + len(self.words)

    def names(self, sources: Sequence[str], number_text: Callable[[float], str]) -> list[str]:
        (source,) = sources
        return [
            *(
                f"score({source}, {label})" if label else f"score({source})"
                for label in self.labels
            ),
            f"length({source})",
            *(f'{source} has "{word}"' for word in self.words),
        ]

    def is_question(self, column: int) -> bool:
        return column > len(self.labels)

    def state(self) -> dict[str, Any]:
        state = {**self.__getstate__(), "labels": list(self.labels), "words": list(self.words)}
        del state["sources"]
        return state

    @classmethod
    def from_state(cls, sources: tuple[int, ...], state: dict[str, Any], read: ReadArray) -> Self:
        return cls(
            sources,
            read(state["keys"], np.int32),
            read(state["counts"], np.int32),
            state["n_texts"],
            read(state["weights"], np.float32),
            read(state["base_scores"], np.float64),
            tuple(state["labels"]),
            tuple(state["words"]),
            read(state["word_numbers"], np.int32),
            state["checksum"],
        )

    def problem(self, sources: Sequence[Column]) -> str | None:
        if len(sources) != 1 or not sources[0].is_coded:
            return "text features are not made from one column of text"
        keys, n_scores = self.keys, len(self.labels)
        is_sound = (
            type(self.n_texts) is type(self.checksum) is int
            and 0 < self.n_texts < 2**31
            and all(type(name) is str for name in (*self.labels, *self.words))
            and len(keys) == len(self.counts)
            and (keys > 0).all()
            and (keys[1:] > keys[:-1]).all()
            and ((self.counts > 0) & (self.counts <= self.n_texts)).all()
            and len(self.base_scores) == n_scores > 0
            and len(self.weights) == len(keys) * n_scores
            and np.isfinite(self.weights).all()
            and np.isfinite(self.base_scores).all()
            and len(self.word_numbers) == len(self.words)
            and ((self.word_numbers >= 0) & (self.word_numbers < len(keys))).all()
        )
        return None if is_sound else "a text column's tokens, weights and words do not match"

    @cached_property
    def _scorer(self) -> _Scorer:
        vocabulary = make_vocabulary(self.keys, self.counts, self.n_texts)
        return _Scorer(
            vocabulary, *map(np.array, (self.weights, self.base_scores, self.word_numbers))
        )

    def _fill(self, texts: Sequence[str], out: Floats) -> None:
        block = make_block(texts)
        _describe(self._scorer, block, np.empty(len(block.keys), np.float32), out)

    def describe(self, texts: Sequence[str], n_threads: int) -> Floats:
        """Its columns, of shape (texts, width)."""
        out, ranges = np.zeros((len(texts), self.width)), list(block_ranges(texts))
        run_tasks(lambda i, _: self._fill(texts[ranges[i]], out[ranges[i]]), len(ranges), n_threads)
        return out

    def compute(self, sources: Sequence[Any], n_threads: int) -> Floats:
        values: Values = sources[0]
        if len(values.data) == 1 and values.data[0] == 0 and type(text := values.levels[0]) is str:
            self._fill([text], row := np.zeros((self.width, 1)))
            return row
        texts = texts_of(values.levels)
        by_level = self.describe([text or "" for text in [*texts, None]], n_threads)
        by_level[[text is None for text in [*texts, None]]] = np.nan
        return by_level[values.data].T

    def to_onnx(self, graph: "Graph", sources: Sequence[str]) -> list[str]:
        raise NotImplementedError("fit with text_features=False for a model that ONNX can run")
