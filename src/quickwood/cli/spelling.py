"""Gives a model the spellings of its training file, which it was fitted without seeing."""

import dataclasses
from collections.abc import Mapping

from quickwood.data.schema import SPELLINGS
from quickwood.model.fitted import FittedModel


def with_spellings(model: FittedModel, spellings: Mapping[str, str]) -> FittedModel:
    """The model, and any members, taking the file's text as pandas or Polars would leave it."""
    model = model.with_members(lambda member: with_spellings(member, spellings))
    if model.own_schema is None or not spellings:
        return model
    columns = tuple(
        column._replace(spelling=spellings[column.name])
        if spellings.get(column.name) in SPELLINGS[column.kind]
        else column
        for column in model.schema.columns
    )
    return model.replace(own_schema=dataclasses.replace(model.schema, columns=columns))
