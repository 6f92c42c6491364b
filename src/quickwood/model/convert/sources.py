"""Picks the reader for a model or a model file."""

import json
import os
import re
from pathlib import Path
from typing import Any

from quickwood.model.convert.common import ConversionError, Converted
from quickwood.model.convert.from_catboost import (
    from_catboost,
    from_catboost_binary,
    from_catboost_json,
)
from quickwood.model.convert.from_lightgbm import from_lightgbm, from_lightgbm_text
from quickwood.model.convert.from_xgboost import from_xgboost, from_xgboost_json
from quickwood.model.files.container import MALFORMED
from quickwood.model.files.ensemble import check_ensemble


def _ubjson_as_json(content: bytes) -> bytes:
    try:
        import xgboost
    except ImportError:
        raise ConversionError(
            "a UBJSON file without XGBoost: install it, or save as .json"
        ) from None
    return bytes(xgboost.Booster(model_file=bytearray(content)).save_raw("json"))


def _from_file(path: Path, X: Any) -> Converted:
    with path.open("rb") as file:
        start = file.read(64)
    if re.match(rb"tree\r?\n", start):
        return from_lightgbm_text(path.read_text(encoding="utf-8"), X)
    if re.match(rb'\s*\{\s*"', start):
        document = json.loads(path.read_bytes())
        is_catboost = "features_info" in document
        return from_catboost_json(document) if is_catboost else from_xgboost_json(document, X)
    if start.startswith(b"CBM1"):
        return from_catboost_binary(path)
    if start.startswith(b"{L"):
        return from_xgboost_json(json.loads(_ubjson_as_json(path.read_bytes())), X)
    raise ConversionError(
        f"{path}: it is not XGBoost's JSON or UBJSON, LightGBM's text, or a CatBoost model"
    )


def _checked(converted: Converted) -> Converted:
    check_ensemble(converted.ensemble, converted.schema.n_levels)
    return converted


def read_source(model: Any, X: Any) -> Converted:
    if isinstance(model, str | os.PathLike):
        try:
            return _checked(_from_file(Path(model), X))
        except ConversionError:
            raise
        except MALFORMED as error:
            problem = f"{type(error).__name__}: {str(error)[:300]}"
            raise ConversionError(f"{model}: it is damaged, or not a model ({problem})") from error
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "xgboost" in libraries:
        return _checked(from_xgboost(model, X))
    if "lightgbm" in libraries:
        return _checked(from_lightgbm(model, X))
    if "catboost" in libraries:
        return _checked(from_catboost(model))
    from quickwood.model.convert.from_sklearn import from_sklearn

    return _checked(from_sklearn(model))
