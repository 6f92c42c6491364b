"""Predicts from the saved models in tests/fixtures, and lets nothing but NumPy be imported.

`tests/test_serving.py` runs it on the checkout, and CI on an installed wheel.
"""

import json
import sys
from pathlib import Path

FOLDER = Path(__file__).parent / "fixtures"
ALLOWED = {"numpy", "quickwood", *sys.stdlib_module_names}
MANY = 5000  # Copies of the rows, so that a batch takes threads and the kernel for many rows.


class OnlyNumPy:
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] not in ALLOWED and not name.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def check_fixtures():
    import numpy as np

    import quickwood.serve

    def check(found, expected):
        if isinstance(np.ravel(expected)[0], str):
            np.testing.assert_array_equal(found, expected)
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-15)

    tables = [json.loads((FOLDER / name).read_bytes()) for name in ("rows.json", "tickets.json")]
    records = [row | ticket for row, ticket in zip(*tables, strict=True)]
    columns = {name: [record[name] for record in records] for name in records[0]}
    served = []
    for path in sorted(FOLDER.glob("*.qw")):
        expected = json.loads(path.with_suffix(".json").read_bytes())
        try:
            model = quickwood.serve.load(path)
        except ImportError as error:
            assert "stacking" in path.name and "from sklearn" in str(error), (path.name, error)
            continue
        check(model.predict(columns), expected["predict"])
        check([model.predict_one(record) for record in records], expected["predict"])
        if hasattr(model, "classes_") and "hard-voting" not in path.name:
            check(model.predict_proba(columns), expected["scores"])
        if "quantile" in path.name:
            assert (np.diff(model.predict_quantiles(columns, [0.1, 0.9])) >= 0).all()
        if "binary-booster" in path.name:
            batch = {name: values * MANY for name, values in columns.items()}
            check(model.predict(batch), expected["predict"] * MANY)
        served.append(path.name)
    print(f"Served {len(served)} models")


if __name__ == "__main__":
    if "--compile" not in sys.argv:  # A checkout needs Numba for kernels that are new to it.
        sys.meta_path.insert(0, OnlyNumPy())
    check_fixtures()
