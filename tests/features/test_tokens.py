"""Tokens and the ridge solver, against slow and obvious versions."""

import itertools
import re

import numpy as np
import pytest
import scipy.sparse

from quickwood.features import ridge, tokens


def plain_tokens(text):
    """For Latin letters, signs and Chinese."""
    text = " ".join(text.casefold().split())
    words = re.findall(r"[a-z0-9é]+|\S", text)
    padded = f" {text} " if text else ""
    runs = {padded[at : at + n] for n in (3, 4) for at in range(len(padded) - n + 1)}
    pairs = set(itertools.pairwise(words))
    return {tokens.WORD: set(words), tokens.PAIR: pairs, tokens.RUN: runs}


def test_texts_share_a_key_exactly_where_they_share_a_token():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abAé1  \n!包裹"), rng.integers(30))) for _ in range(200)]
    for first, second in itertools.pairwise(texts):
        keys, others = tokens.keys_of([first]), tokens.keys_of([second])
        shared = np.intersect1d(keys, others)
        for sort, own in plain_tokens(first).items():
            assert np.count_nonzero(keys & 3 == sort) == len(own)
            assert np.count_nonzero(shared & 3 == sort) == len(own & plain_tokens(second)[sort])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ｃafe\u0301  STRAßE", ["café", "strasse"]),  # noqa: RUF001
        ("यह किताब।", ["यह", "किताब", "।"]),
        ("退款😀\ud800", ["退", "款", "😀", "\ud800"]),
        ("", []),
    ],
)
def test_words_in_any_script(text, words):
    keys = tokens.keys_of([text])
    assert [tokens.word_with_key(text, key) for key in keys if key & 3 == tokens.WORD] == words


def test_each_lane_is_a_weighted_ridge_regression():
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random(60, 40, 0.15, "csr", np.float32, rng)
    rows = ridge.SparseRows(matrix.indptr.astype(np.int64), matrix.indices, matrix.data)
    targets = rng.normal(size=(60, ridge.LANES)).astype(np.float32)
    weights = rng.choice([0, 0.5, 1], targets.shape).astype(np.float32)
    free = np.full_like(targets, np.inf)
    goals = ridge.Goals(targets, weights, -free, free)
    freedom = ridge.freedom_by_effect(rows, 40, goals)
    models, scores = ridge.fit_lanes(rows, 40, goals, freedom)
    dense = matrix.toarray()
    for lane in range(ridge.LANES):
        weighted = dense.T * weights[:, lane]
        effects = (
            (weighted > 0) @ (weights * targets)[:, lane] / ((dense.T > 0) @ weights[:, lane] + 1)
        )
        own = effects**2 / np.average(dense**2 @ effects**2, weights=weights[:, lane])
        weighted *= own[:, None]
        exact = np.linalg.solve(weighted @ dense + np.eye(40), weighted @ targets[:, lane])
        np.testing.assert_allclose(models[:, lane], exact, atol=1e-3)
        np.testing.assert_allclose(scores[:, lane], dense @ exact, atol=2e-3)
