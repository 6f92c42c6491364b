"""Features as part of a model file."""

import dataclasses
from typing import Any, TypeVar

import numpy as np

from quickwood.data.schema import Schema
from quickwood.features.feature import ColumnFeature, Feature
from quickwood.features.kinds import KINDS
from quickwood.model.convert.schema import schema_from_json
from quickwood.model.files.arrays import pack_array, unpack_array
from quickwood.model.files.container import require

Family = TypeVar("Family", bound=Feature)


def pack_feature(feature: Feature) -> dict[str, Any]:
    state = {
        name: pack_array(value) if isinstance(value, np.ndarray) else value
        for name, value in feature.state().items()
    }
    return {"kind": feature.kind, "sources": list(map(int, feature.sources)), **state}


def unpack_feature(packed: dict[str, Any], family: type[Family]) -> Family:
    """The feature, which must be of this family. It has yet to be checked against the columns."""
    # Formats 1 and 2 name no kind, and have only these two.
    name = packed.get("kind", "weighted_sum" if "factor" in packed else "lookup")
    require(name in KINDS, f"it has a derived column of the unknown kind {name!r}")
    sources = tuple(packed["sources"])
    require(all(type(source) is int for source in sources), "a count is not a whole number")
    feature = KINDS[name].from_state(sources, packed, unpack_array)
    if not isinstance(feature, family):
        raise ValueError(f"a derived column of the kind {name!r} is out of place")
    return feature


def check_sources(feature: Feature, n_columns: int) -> None:
    are_columns = all(0 <= source < n_columns for source in feature.sources)
    require(are_columns, "a derived column is made from a column that does not exist")


def pack_schema(schema: Schema) -> dict[str, Any]:
    return {**schema.to_json(), "features": list(map(pack_feature, schema.features))}


def unpack_schema(packed: dict[str, Any]) -> Schema:
    """The schema, with its features checked against its columns."""
    schema = schema_from_json(packed)
    features = [unpack_feature(one, ColumnFeature) for one in packed.get("features", [])]  # type: ignore[type-abstract]
    for feature in features:
        check_sources(feature, len(schema.columns))
        if problem := feature.problem([schema.columns[source] for source in feature.sources]):
            raise ValueError(problem)
    return dataclasses.replace(schema, features=tuple(features))
