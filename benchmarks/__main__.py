"""Time Quickwood beside its peers, and print the results with their targets as Markdown."""

import argparse
import json
import re
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.cases import SUITES
from benchmarks.runner import Options, describe_machine, preload_kernels, run_case


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=[*SUITES, "all"], metavar="SUITE", help="%(choices)s")
    add("--data", type=Path, metavar="DIR", help="real tables; without it only synthetic ones run")
    add("--only", default="", metavar="PATTERN", help="a regular expression in the cases' names")
    add("--reuse-peers", action="store_true", help="take peers' figures from an earlier run")
    add("--slow-peers", action="store_true", help="add YDF, and rerun the recorded defaults")
    add("--scale", type=float, default=1, help="multiplies the rows")
    add("--trees", type=float, default=1, help="multiplies the trees")
    add("--timeout", type=float, default=180, help="seconds for one library in one case")
    add("--output", type=Path, metavar="FILE.json", help="rewritten after every case")
    arguments = parser.parse_args()
    if arguments.data and not (arguments.data / "catalog.json").is_file():
        parser.error(f"{arguments.data} has no catalog.json")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    options = Options(*(getattr(arguments, name) for name in Options._fields))
    chosen = [
        (suite, case)
        for suite in (SUITES if "all" in arguments.suites else arguments.suites)
        for case in SUITES[suite]
        if re.search(arguments.only, case.name)
        and (options.data or not case.table or not isinstance(case.table, str))
    ]
    if not chosen:
        sys.exit("No case matches. Cases on real tables need --data.")
    machine, records = describe_machine(), []
    run = {"machine": machine, "scale": options.scale, "trees": options.trees, "cases": records}
    preload_kernels([case for _, case in chosen])
    for suite, case in chosen:
        start = time.perf_counter()
        results = run_case(case, options, machine)
        records.append({"suite": suite, "name": case.name, "results": results})
        if arguments.output:
            arguments.output.write_text(json.dumps(run, indent=1))
        elapsed = time.perf_counter() - start
        print(f"[{elapsed:4.0f} s] {report.progress(records[-1])}", file=sys.stderr)
    print(report.markdown(run))
    return any("error" in figures for record in records for figures in record["results"].values())


if __name__ == "__main__":
    sys.exit(main())
