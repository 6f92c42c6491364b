"""What a tree may do."""

import dataclasses

from quickwood.runtime.arrays import Ints


@dataclasses.dataclass(frozen=True, eq=False)
class TreeRules:
    """scikit-learn's parameters, with fractions of rows and columns already made counts."""

    criterion: str
    splitter: str = "exact"  # Or "cells" for ensembles, or "random" for extra trees.
    max_depth: int | None = None
    min_samples_split: int = 2
    min_samples_leaf: int = 1
    min_level_rows: int = 0  # Above 0, an exact tree's columns of many levels must beat chance.
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    max_features: int | None = None
    max_leaf_nodes: int | None = None
    multiway: bool = False
    monotonic: Ints | None = None
    ccp_alpha: float = 0.0
    is_sparse: bool = False  # Leaves keep only the classes that they hold.

    def __post_init__(self) -> None:
        binary_only = {
            "max_leaf_nodes": self.max_leaf_nodes is not None,
            "monotonic_cst": self.monotonic is not None,
            "ccp_alpha": self.ccp_alpha > 0,
            f"criterion={self.criterion!r}": self.criterion in ("absolute_error", "poisson"),
        }
        for name, is_used in binary_only.items():
            if self.multiway and is_used:
                raise ValueError(f"categorical_split='multiway' cannot be combined with {name}")
