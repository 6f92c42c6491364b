"""Damages the saved models at random, and checks that each is refused or loads as a sound model.

`python tests/damaged_files.py FIRST_SEED COUNT` runs under caps on memory and time, and prints
each seed as it starts so that a crash can be repeated.
"""

import faulthandler
import json
import random
import resource
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from mixed_tables import as_codes, mixed_table, scores
from saved_models import FOLDER

import quickwood as qw
from quickwood.model.files.container import read_document, write_document
from quickwood.model.files.models import read_model
from quickwood.model.fitted import fitted_model
from quickwood.predict.answers import predictions
from quickwood.predict.survival import has_curves

NUMBERS = [0, 1, -1, 2, 3, 6, 255, 2**31 - 1, 2**40, 10**30, 0.5, 1e308, np.inf, np.nan]
JUNK = [*NUMBERS, None, True, "", "x", "sum", "vote", "median", "softmax", "fit", [], [0], {}]


def more_models():
    """Those whose fields no fixture can have, as they do not take the fixtures' rows."""
    X, targets = mixed_table(60)
    y, days = targets["regression"], pd.date_range("2024-01-01", periods=len(X))
    spelled = {"day": days.strftime("%d/%m/%Y"), "cost": [f"${999 * one:,.2f}" for one in y]}
    noted = qw.DecisionTreeRegressor(max_depth=3).fit(pd.DataFrame(spelled), y)
    noted.metadata_ = {"on": days[0].date(), "at": days[0].to_pydatetime(), "tags": {1}}
    return {
        "spelled": noted,
        "array": qw.RandomForestRegressor(2, max_depth=2).fit(as_codes(X), np.c_[y, -y]),
        "offset": qw.GradientBoostingRegressor(n_estimators=2).fit(X, y, offset=y / 2),
    }


def with_bytes_damaged(content, rng):
    start, length = rng.randrange(len(content)), rng.choice([1, 1, 2, 8, 100])
    if rng.random() < 0.5:  # Most of a small file is its header.
        start = rng.randrange(8 + int.from_bytes(content[:8], "little"), len(content))
    before, part, after = (
        content[:start],
        content[start : start + length],
        content[start + length :],
    )
    flipped = bytes([part[0] ^ 1 << rng.randrange(8)]) + part[1:]
    replacement = rng.choice([flipped, flipped, rng.randbytes(len(part)), b"\xff" * len(part)])
    return before + rng.choice([b"", after, part + part + after, *[replacement + after] * 5])


def places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


def damage_part(document, rng):
    """One change that keeps the container sound."""
    found = list(places(document))
    arrays = [(holder, key) for holder, key in found if isinstance(holder[key], np.ndarray)]
    holder, key = rng.choice(rng.choice([found, arrays]))
    value = holder[key]
    if isinstance(value, np.ndarray) and value.size and rng.random() < 0.9:
        changed = value.astype(rng.choice([value.dtype, np.int32, np.float64]))
        changed[rng.randrange(len(value))] = np.array(float(rng.choice(NUMBERS))).astype(
            changed.dtype
        )
        holder[key] = rng.choice([*[changed] * 4, value[1:], value[::-1], np.tile(value, 2)])
    elif rng.random() < 0.2:
        del holder[key]
    else:
        others = [h[k] for h, k in found if not isinstance(h[k], dict | list)]
        holder[key] = rng.choice(rng.choice([JUNK, JUNK, others]))


def rows_for(model):
    """Rows that fit whatever the schemas of the model and its members now are."""
    rng, choices = np.random.default_rng(0), {}
    members = model.members
    for member in [*members, model]:
        for name, kind, levels, *_ in member.schema.columns if member.own_schema else ():
            values = list(levels) if kind != "number" else [-3.0, 0.0, 1.0, 1e300]
            if kind == "date":
                values = [pd.Timestamp("1700-01-01"), pd.Timestamp("2023-03-26 01:30")]
            choices[name] = [value for value in choices.get(name, values) if value in values]
    table = {name: rng.choice(np.array([*v, None], object), 70) for name, v in choices.items()}
    for member in [*members, model]:  # An offset has no gaps, and an exposure is not negative.
        for source in member.ensemble.offset_columns if member.has_trees else ():
            table[member.schema.names[source.column]] = np.ones(70)
    names = (model if model.own_schema else members[0]).schema.names
    return pd.DataFrame(table, dtype=object)[list(names)]


def use(model):
    """Everything that trusts the file."""
    table = rows_for(fitted_model(model))
    if fitted_model(model).has_trees and model.ensemble_.needs_offset:
        assert len(model.predict(table, np.zeros((70, model.ensemble_.n_outputs)))) == 70
        return
    found = scores(model, table)
    parts = found if isinstance(found, list) else [found]  # Several labels have a table each.
    assert {len(model.predict(table)), *map(len, parts)} == {70}
    if fitted_model(model).has_trees:
        model.apply(table)
        if not model.ensemble_.combiner.endswith("median"):
            model.shap_values(table)
        assert len(model.feature_importances_) == model.n_features_in_
        if model.ensemble_.n_trees:
            assert qw.export_text(model, tree=0)
    if hasattr(model, "unusual_columns"):
        model.unusual_columns(table, 1)
        model.decision_function(table)
    if has_curves(fitted_model(model)):
        model.predict_survival_function(table, [0, 2])
    if hasattr(model, "staged_predict"):
        list(model.staged_predict(table))
    if fitted_model(model).has_quantiles:
        model.predict_quantiles(table, [0.1, 0.9])


def opened(load, path):
    """The model, or why it is refused."""
    try:
        return load(path)
    except qw.ModelFileError as error:
        return str(error)


def try_damage(seed, sources, path):
    rng = random.Random(seed)
    source, way = rng.choice(sources), ("bytes", "bytes, repaired", "part", "part")[seed % 4]
    if way == "part":
        with read_document(source) as document:
            pass
        damage_part(document, rng)
        write_document(path, document)
    else:
        content = with_bytes_damaged(source.read_bytes(), rng)
        if way != "bytes":
            content = content[:-4] + zlib.crc32(content[:-4]).to_bytes(4, "little")
        path.write_bytes(content)
    model, plain = opened(qw.load, path), opened(read_model, path)
    if isinstance(plain, str):
        assert isinstance(model, str)
    elif plain.has_trees and plain.ensemble.needs_offset:
        return f"{way}: loaded"  # Soundly, as a model that predicts nothing without an offset.
    else:  # It reads neither the parameters nor the records of the fit, so `load` may refuse.
        assert len(predictions(plain, rows_for(plain), 1)) == 70
    if isinstance(model, str):
        return f"{way}: refused"
    assert way != "bytes" or content == source.read_bytes()
    use(model)
    return f"{way}: loaded"


def main(first_seed, count):
    warnings.simplefilter("ignore")
    sources, outcomes = sorted(FOLDER.glob("*.qw")), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, model in more_models().items():
            sources.append(Path(folder, f"{name}.qw"))
            model.save(sources[-1])
        for source in sources:
            use(qw.load(source))
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, in_use + 2**29))
        for seed in range(first_seed, first_seed + count):
            print(seed, flush=True)
            faulthandler.dump_traceback_later(120, exit=True)
            outcomes[try_damage(seed, sources, Path(folder, "model.qw"))] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
