"""Computes the columns that a model derives from those of the table."""

from quickwood.features.deriver import Deriver
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Matrix


def _deriver_of(ensemble: Ensemble) -> Deriver:
    return Deriver(ensemble.derived)


def check_columns(ensemble: Ensemble, matrix: Matrix) -> None:
    if matrix.shape[1] != ensemble.n_columns:
        raise ValueError(f"The model takes {ensemble.n_columns} columns, not {matrix.shape[1]}")


def with_derived(ensemble: Ensemble, matrix: Matrix) -> Matrix:
    """The table with the model's derived columns after its own."""
    check_columns(ensemble, matrix)
    return ensemble.layout(_deriver_of).appended(matrix) if ensemble.derived else matrix
