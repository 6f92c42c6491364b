"""Compiles the launches that `device_checks.py` recorded to PTX, and prints it as JSON."""

import importlib
import json
import pickle
import sys
from pathlib import Path

from numba import cuda
from numba.cuda.typing.typeof import typeof

found = []
for (module, name, _), arguments in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
    function = getattr(importlib.import_module(module), name).dispatcher.py_func
    for major in (8, 9):
        signature = tuple(map(typeof, arguments))
        ptx, _ = cuda.compile_ptx(function, signature, cc=(major, 0), device=False, abi="numba")
        found.append({"name": name, "target": f"sm_{major}0", "ptx": ptx})
json.dump(found, sys.stdout)
