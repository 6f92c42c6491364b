"""The model file's container: a JSON document and its arrays, laid out as a safetensors file.

The safetensors package would copy every array, and checks no checksum. Here the file is read
once, and its arrays are views of that buffer.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from quickwood.runtime.arrays import Array
from quickwood.runtime.files import FilePath, atomic_write

VERSION = 3
_SIGNATURE = re.compile(
    rb'.{8}\{"__metadata__":\{"format":"quickwood","version":"(\d+)"', re.DOTALL
)
_CHECKSUM_SIZE = 4
_DTYPES: dict[str, np.dtype[Any]] = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in [("u", (1, 2, 4, 8)), ("i", (1, 2, 4, 8)), ("f", (2, 4, 8))]
    for size in sizes
}
# What interpreting data of the wrong form can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class ModelFileError(ValueError):
    """The file is not a model that this version of Quickwood can read."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def write_document(path: FilePath, document: Any) -> None:
    """Save JSON-able data that may hold flat arrays of integers or floats."""
    arrays: dict[str, Array] = {}

    def set_aside(array: Array) -> dict[str, str]:
        name = str(len(arrays))
        arrays[name] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        return {"$array": name}

    text = json.dumps(document, default=set_aside, separators=(",", ":"))
    # Widest first, so that each array is aligned with no padding.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, Any] = {
        "__metadata__": {"format": "quickwood", "version": str(VERSION), "model": text}
    }
    end = 0
    for name, array in [*arrays.items(), ("checksum", np.zeros(_CHECKSUM_SIZE, np.uint8))]:
        start, end = end, end + array.nbytes
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    checksum = 0
    with atomic_write(path) as file:
        pieces = [array.data for array in arrays.values()]
        for piece in [memoryview(len(encoded).to_bytes(8, "little") + encoded), *pieces]:
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(checksum.to_bytes(_CHECKSUM_SIZE, "little"))


def _checked_bytes(path: FilePath) -> Array:
    with open(path, "rb") as file:
        signature = _SIGNATURE.match(file.read(80))
        if not signature:
            raise ModelFileError(f"{path} is not a Quickwood model file")
        if int(signature[1]) > VERSION:
            raise ModelFileError(
                f"{path} has format version {int(signature[1])}, from a newer Quickwood; "
                f"this one reads up to version {VERSION}, so upgrade it"
            )
        file.seek(0)
        content = np.fromfile(file, np.uint8)
    checksum = int.from_bytes(content[-_CHECKSUM_SIZE:].data, "little")
    if zlib.crc32(content[:-_CHECKSUM_SIZE].data) != checksum:
        raise ModelFileError(f"{path} is damaged: it is truncated or altered (wrong checksum)")
    return content


def _parse(content: Array) -> Any:
    header_end = 8 + int.from_bytes(content[:8].data, "little")
    header, data = json.loads(content[8:header_end].tobytes()), content[header_end:]
    text = header.pop("__metadata__")["model"]
    arrays, position = {}, 0
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        require(position == start <= end <= len(data), "its arrays overlap or leave gaps")
        arrays[name] = data[start:end].view(_DTYPES[entry["dtype"]])
        require(entry["shape"] == [len(arrays[name])], "an array has the wrong shape")
        position = end

    def with_array(item: dict[str, Any]) -> Any:
        # Each array is given out once, so that memory stays in proportion to the file.
        return arrays.pop(item["$array"]) if "$array" in item else item

    return json.loads(text, object_hook=with_array)


@contextlib.contextmanager
def read_document(path: FilePath) -> Iterator[Any]:
    """The saved data. The block interprets it, and whatever it trips over is a `ModelFileError`."""
    path = os.fspath(path)
    content = _checked_bytes(path)
    try:
        yield _parse(content)
    except MALFORMED as error:
        cause = str(error) if isinstance(error, ValueError) else repr(error)
        raise ModelFileError(f"{path} is damaged: {cause[:300]}") from error
