"""What a fitted model answers for a user's table, whether it is one ensemble or a combination."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from quickwood.data.containers import aligned, take_columns
from quickwood.data.schema import Encoded
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import (
    Average,
    FittedModel,
    Foreign,
    SampleAverage,
    Stack,
    WeightedRounds,
)
from quickwood.model.outputs import by_target, squeezed
from quickwood.predict.links import inverse_link, vote_scores
from quickwood.predict.scores import predict, predict_raw, predict_shares, weighted_median
from quickwood.runtime.arrays import Array, Floats

_BLOCK_SHARES = 1 << 22


def outputs(model: FittedModel, X: Any, n_jobs: int | None) -> Floats:
    """A column for each target, or for each class of each target.

    A model of classes that has no probabilities gives its predicted class a share of 1.
    """
    body, has_classes = model.body, model.task.has_classes
    if isinstance(body, Ensemble):
        score = predict_shares if has_classes else predict
        return score(body, model.schema.encode(X, n_jobs), n_jobs)
    if has_classes and not offers(model, "predict_proba"):
        return (predictions(model, X, n_jobs)[:, None] == model.classes[0]).astype(np.float64)
    X = members_input(model, X, n_jobs)
    match body:
        case Average():
            return np.average([_outputs(member, X) for member in body.members], 0, body.weights)
        case SampleAverage():
            parts = _each_sample(body, X, n_jobs, partial(outputs_among, classes=model.classes))
            return reduce(np.add, parts) / len(body.members)
        case WeightedRounds() if has_classes:
            return vote_shares(_mean_votes(model, body, X), len(model.classes[0]))
        case WeightedRounds():
            return weighted_median(round_answers(model, X), body.weights)[:, None]
        case Stack():
            return _outputs(body.final, stacked(model, body, X))
        case Foreign():
            found = body.estimator.predict_proba(X) if has_classes else body.estimator.predict(X)
            return np.asarray(found)[:, None] if np.ndim(found) == 1 else np.asarray(found)
    raise NotImplementedError(type(body))


def predictions(model: FittedModel, X: Any, n_jobs: int | None) -> Array:
    """Labels or numbers, as `predict` gives them."""
    body = model.body
    if isinstance(body, Ensemble):
        if body.trees.is_sparse:
            return _predictions_in_blocks(model, X, n_jobs)
        task = model.task  # As `outputs` does, without the call, which one row would notice.
        score = predict_shares if task.has_classes else predict
        return task.decide(score(body, model.schema.encode(X, n_jobs), n_jobs), model.classes)
    if isinstance(body, Foreign):
        return np.asarray(body.estimator.predict(X))
    if isinstance(body, Stack):
        inputs = stacked(model, body, members_input(model, X, n_jobs))
        return labelled(model, member_answer(body.final, "predict", inputs))
    if isinstance(body, Average) and body.is_vote:
        X, numbers = members_input(model, X, n_jobs), np.arange(len(model.classes[0]))
        weights = np.ones(len(body.members)) if body.weights is None else body.weights
        votes = (
            weight * (member_answer(member, "predict", X)[:, None] == numbers)
            for member, weight in zip(body.members, np.array(weights, float), strict=True)
        )
        return model.task.decide(reduce(np.add, votes), model.classes)
    return model.task.decide(outputs(model, X, n_jobs), model.classes)


def probabilities(model: FittedModel, X: Any, n_jobs: int | None) -> Any:
    """Class shares, as `predict_proba` gives them: a list of arrays for several targets."""
    shares = outputs(model, X, n_jobs)
    return shares if len(model.classes) == 1 else by_target(shares, list(map(len, model.classes)))


def record_probabilities(model: FittedModel, shares: Any) -> Any:
    """One row's `probabilities` by class: a dict, or a list of them for several targets."""
    if len(model.classes) == 1:
        return dict(zip(model.classes[0].tolist(), shares[0].tolist(), strict=True))
    pairs = zip(model.classes, shares, strict=True)
    return [dict(zip(labels.tolist(), own[0].tolist(), strict=True)) for labels, own in pairs]


def margins(model: FittedModel, X: Any, n_jobs: int | None) -> Floats:
    """Raw scores, as `decision_function` gives them."""
    body = model.body
    if isinstance(body, Ensemble):
        raw = predict_raw(body, model.schema.encode(X, n_jobs), n_jobs)
        return squeezed(raw * body.margin_unit)
    X = members_input(model, X, n_jobs)
    match body:
        case SampleAverage():
            if any(len(member.classes[0]) != len(model.classes[0]) for member in body.members):
                raise ValueError("decision_function needs every member to have seen every class")
            parts = _each_sample(body, X, n_jobs, lambda m, part: margins(m, part, m.n_jobs))
            return np.mean(list(parts), axis=0)
        case WeightedRounds():
            return vote_margins(_mean_votes(model, body, X))
        case Stack():
            return member_answer(body.final, "decision_function", stacked(model, body, X))
        case Foreign():
            return body.estimator.decision_function(X)
    raise NotImplementedError(type(body))


# By scikit-learn's names.
METHODS = {"predict": predictions, "predict_proba": probabilities, "decision_function": margins}


def offers(model: FittedModel, method: str) -> bool:
    """Whether the model has an answer for one of `METHODS`."""
    if isinstance(model.body, Foreign):
        return hasattr(model.body.estimator, method)
    if method == "predict" or not model.task.has_classes:
        return method == "predict"
    match model.body:
        case Stack(final=final):
            return offers(final, method)
        case Average(is_vote=is_vote):
            return method == "predict_proba" and not is_vote
        case Ensemble(combiner=combiner):
            return method == "predict_proba" or combiner == "sum"
        case SampleAverage(members=members):
            return method == "predict_proba" or offers(members[0], method)
    return True


def _predictions_in_blocks(model: FittedModel, X: Any, n_jobs: int | None) -> Array:
    """The shares of very many classes are only ever held for a block of rows."""
    matrix, step = model.schema.encode(X, n_jobs), max(1, _BLOCK_SHARES // model.ensemble.n_outputs)
    matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
    blocks = (Encoded(matrix[at : at + step]) for at in range(0, matrix.shape[0] or 1, step))
    shares = (outputs(model, block, n_jobs) for block in blocks)
    return np.concatenate([model.task.decide(part, model.classes) for part in shares])


def members_input(model: FittedModel, X: Any, n_jobs: int | None) -> Any:
    """X as a combination's members get it: encoded once for all of them, where that serves."""
    if model.takes_encoded:
        return Encoded(model.schema.encode(X, n_jobs))
    return X if model.own_schema is None else aligned(model.own_schema, X, _reads_dicts(model))


def _reads_dicts(model: FittedModel) -> bool:
    """Whether only Quickwood's own models get the table, as other libraries' take no dict."""
    body = model.body
    if isinstance(body, Foreign) or (isinstance(body, Stack) and body.passthrough):
        return False
    return all(map(_reads_dicts, model.members))


def record_input(model: FittedModel, record: Mapping[Any, Any]) -> Any:
    """A table of one row, from its values by column name."""
    if model.takes_encoded or not (model.schema.has_names and _reads_dicts(model)):
        return Encoded(model.schema.encode_record(record))
    return {name: np.array([value], object) for name, value in record.items()}


def member_answer(member: FittedModel, method: str, X: Any) -> Array:
    """The answer to one of `METHODS`, on the member's own number of threads."""
    return METHODS[method](member, X, member.n_jobs)


def _outputs(member: FittedModel, X: Any) -> Floats:
    return outputs(member, X, member.n_jobs)


def labelled(model: FittedModel, predicted: Array) -> Array:
    """A member's predictions as the model's: class numbers become its labels."""
    return model.classes[0][predicted] if model.classes else predicted


def outputs_among(member: FittedModel, X: Any, classes: Sequence[Array]) -> Floats:
    """The member's outputs, with a share of 0 for each of these classes that it lacks."""
    known = _outputs(member, X)
    if not classes:
        return known
    shares = np.zeros((len(known), len(classes[0])))
    shares[:, np.searchsorted(classes[0], member.classes[0])] = known
    return shares


def _each_sample(
    body: SampleAverage, X: Any, n_jobs: int | None, answer: Callable[[FittedModel, Any], Floats]
) -> Iterable[Floats]:
    pairs = zip(body.members, (take_columns(X, own) for own in body.columns), strict=True)
    if n_jobs in (None, 1):
        return (answer(*pair) for pair in pairs)
    from sklearn.utils.parallel import Parallel, delayed

    return Parallel(n_jobs, return_as="generator")(delayed(answer)(*pair) for pair in pairs)


def round_answer(member: FittedModel, X: Any, classes: Sequence[Array]) -> Array:
    """The class number or the value that one of AdaBoost's members gives each row."""
    predicted = np.ravel(member_answer(member, "predict", X))
    return np.searchsorted(classes[0], predicted) if classes else predicted


def round_answers(model: FittedModel, X: Any) -> Array:
    """Every member's `round_answer`, of shape (rows, rounds)."""
    return np.column_stack([round_answer(member, X, model.classes) for member in model.members])


def _mean_votes(model: FittedModel, body: WeightedRounds, X: Any) -> Floats:
    return np.average(vote_scores(len(model.classes[0]))[round_answers(model, X)], 1, body.weights)


def vote_shares(raw: Floats, n_classes: int) -> Floats:
    """AdaBoost's probabilities, from a mean of `vote_scores`."""
    return inverse_link("softmax", raw * [0, 1] if n_classes == 2 else raw)


def vote_margins(raw: Floats) -> Floats:
    """AdaBoost's decision function, from a mean of `vote_scores`."""
    return squeezed(raw * max(raw.shape[1] - 1, 1))


def answer_columns(answers: Sequence[Array], methods: Sequence[str], n_classes: int) -> list[Array]:
    """Each member's answer as columns. Of two probabilities, the first adds nothing."""
    columns = []
    for answer, method in zip(answers, methods, strict=True):
        first = 1 if method == "predict_proba" and n_classes == 2 else 0
        columns.append(answer[:, None] if answer.ndim == 1 else answer[:, first:])
    return columns


def side_by_side(columns: list[Array], X: Any, passthrough: bool) -> Any:
    """The final model's table: the members' columns, and with `passthrough` those of X."""
    if not passthrough:
        return np.hstack(columns)
    from scipy import sparse

    if sparse.issparse(X):
        return sparse.hstack([*columns, X], format=X.format)
    return np.hstack([*columns, X])


def stacked(model: FittedModel, body: Stack, X: Any) -> Any:
    """The final model's table for `members_input`."""
    pairs = zip(body.members, body.methods, strict=True)
    answers = [member_answer(member, method, X) for member, method in pairs]
    columns = answer_columns(answers, body.methods, sum(map(len, model.classes)))
    return side_by_side(columns, X, body.passthrough)
