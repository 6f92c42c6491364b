"""A small labelled table that needs no frame library."""

from typing import Any

from quickwood.explain.wording import one_line, rounded
from quickwood.runtime.arrays import Array


class NamedArrays(dict[str, Array]):
    """Arrays of one length, by name. The first labels the rows."""

    def sorted_by(self, name: str) -> "NamedArrays":
        """Largest first."""
        order = (-self[name]).argsort(kind="stable")
        return NamedArrays({key: values[order] for key, values in self.items()})

    def to_frame(self, backend: str = "pandas") -> Any:
        """The table as a "pandas", "polars" or "pyarrow" frame."""
        import narwhals as nw

        plain = {name: a.tolist() if a.dtype == object else a for name, a in self.items()}
        return nw.from_dict(plain, backend=backend).to_native()  # type: ignore[arg-type]

    def __repr__(self) -> str:
        columns = []
        for name, values in self.items():
            text, pad = (one_line, str.ljust) if values.dtype == object else (rounded, str.rjust)
            cells = [name, *map(text, values.tolist())]
            width = max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
        return "\n".join("  ".join(row) for row in zip(*columns, strict=True))
