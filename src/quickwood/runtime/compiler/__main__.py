"""Compiles the kernels that a checkout lacks or, given a folder, the libraries of a wheel."""

import argparse
from pathlib import Path

from quickwood.runtime.builds import PLATFORMS, this_platform
from quickwood.runtime.compiler.package import compile_checkout, write_libraries

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m quickwood.runtime.compiler", description=__doc__)
    parser.add_argument("--libraries", type=Path, metavar="FOLDER")
    parser.add_argument("--platform", choices=PLATFORMS, help="to run on any such machine")
    given = parser.parse_args()
    if given.libraries is None:
        compile_checkout()
    elif given.platform is None:
        write_libraries(given.libraries, this_platform(), for_any_machine=False)
    else:
        write_libraries(given.libraries, PLATFORMS[given.platform], for_any_machine=True)
