"""Small tables with dates and free text."""

import numpy as np
import pandas as pd

WORDS = (  # noqa: SIM905
    "parcel arrived late early box was open the driver called twice colour is wrong right size "
    "fits well thanks again please send another invoice missing screws café naïve 包裹 很快"
).split()


def sentences(rng, n_rows, length=6):
    return [" ".join(words) for words in rng.choice(WORDS, (n_rows, length))]


def support_tickets(n_rows=600, seed=0, zone="Europe/Berlin"):
    """A frame with gaps, and a target of each task that needs the hour and one word."""
    rng = np.random.default_rng(seed)
    opened = pd.Timestamp("2022-01-01", tz=zone) + pd.to_timedelta(
        rng.integers(0, 700 * 24 * 60, n_rows), "min"
    )
    wants_refund = rng.random(n_rows) < 0.4
    notes = zip(sentences(rng, n_rows), wants_refund, strict=True)
    X = pd.DataFrame(
        {
            "opened": opened,
            "note": [f"{text} {'Refund' if wants else ''}".strip() for text, wants in notes],
            "amount": rng.normal(size=n_rows).round(2),
            "closed": opened + pd.to_timedelta(rng.integers(1, 200, n_rows), "h"),
        }
    )
    is_slow = (X["closed"] - X["opened"]) > pd.Timedelta(hours=100)
    score = (2 * wants_refund + (opened.hour >= 12) + is_slow + X["amount"] / 4).to_numpy()
    for name in ("opened", "note"):
        X.loc[rng.random(n_rows) < 0.03, name] = None
    return X, {
        "regression": score,
        "binary": (score > 1.6).astype(int),
        "multiclass": np.digitize(score, [1.5, 2.5]),
    }
