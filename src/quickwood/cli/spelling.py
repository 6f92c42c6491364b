"""Gives a model the spellings of its training file, which it was fitted without seeing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from quickwood.data.schema import SPELLINGS


def teach_spellings(model: Any, spellings: Mapping[str, str]) -> None:
    """Make the model, and any members, take the file's text as pandas or Polars would leave it."""
    if not spellings:
        return
    if (schema := getattr(model, "schema_", None)) is not None:
        columns = tuple(
            column._replace(spelling=spellings[column.name])
            if spellings.get(column.name) in SPELLINGS[column.kind]
            else column
            for column in schema.columns
        )
        model.schema_ = dataclasses.replace(schema, columns=columns)
    for member in vars(model).get("estimators_", ()):
        teach_spellings(member, spellings)
