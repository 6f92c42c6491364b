"""Time default fits at each number of threads, and estimate the share of each that is serial."""

import argparse
import importlib.util
from pathlib import Path
from statistics import geometric_mean

from benchmarks import tables
from benchmarks.learners import LEARNERS
from benchmarks.measure import measure
from quickwood.runtime.threads import thread_count

TABLES = "higgs_7k letter california_housing bike_sharing adult electricity diamonds weather_aus"
PEERS = {"boosting": ("CatBoost", "LightGBM", "scikit-learn"), "forest": ("oneDAL", "scikit-learn")}
TARGETS = "Targets: two threads 1.8x one in the mean and 1.6x on each; serial share under 10%."


def seconds(library: str, kind: str, table: tables.Table, n_threads: int) -> float:
    return measure(lambda: LEARNERS[library](kind, {}, table, n_threads)).seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cores", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--tables", nargs="+", default=TABLES.split())
    parser.add_argument("--kind", choices=list(PEERS), default="boosting")
    parser.add_argument("--peers", action="store_true", help="time those installed, on all cores")
    arguments = parser.parse_args()
    counts = sorted({count for count in (1, 2, 4, thread_count()) if count <= thread_count()})
    peers = [
        peer
        for peer in (PEERS[arguments.kind] if arguments.peers else ())
        if importlib.util.find_spec(LEARNERS[peer].package.split(".")[0])
    ]
    header = ["Table", "Rows", *(f"{n} threads" for n in counts), "Two over one", "Serial", *peers]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    gains = []
    for name in arguments.tables:
        table = tables.load(name, arguments.data, 1, False)[0]
        times = [seconds("quickwood", arguments.kind, table, count) for count in counts]
        gains.append(times[0] / times[1])
        # By Amdahl's law. It includes the time that a thread idles at the end of a stage.
        cells = [name, f"{len(table.y):,}", *(f"{one:.2f} s" for one in times)]
        cells += [f"{gains[-1]:.2f}x", f"{2 / gains[-1] - 1:.0%}"]
        cells += [f"{seconds(peer, arguments.kind, table, counts[-1]):.2f} s" for peer in peers]
        print("|", " | ".join(cells), "|", flush=True)
    print(
        f"\nTwo threads over one: {geometric_mean(gains):.2f}x, least {min(gains):.2f}x.", TARGETS
    )


if __name__ == "__main__":
    main()
