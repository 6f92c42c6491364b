"""Sizes a grower's scratch. Most of it is an upper bound, and untouched pages cost nothing."""

import math

import numpy as np

from quickwood.data.ranks import RankTable
from quickwood.grow.cart import workspace as ws
from quickwood.grow.cart.rules import TreeRules
from quickwood.runtime.arrays import Floats, binary_scale, reserve

_CRITERIA = ("gini", "entropy", "squared_error", "poisson", "absolute_error")
_SPLITTERS = ("exact", "cells", "random")


def _settings(
    table: RankTable, targets: Floats, output_sizes: tuple[int, ...], rules: TreeRules
) -> ws.Settings:
    n_targets, limit = targets.shape[1], table.n_rows + 1
    min_leaf_rows = min(int(rules.min_samples_leaf), limit)
    counts_rows = min_leaf_rows > 1 and rules.criterion != "absolute_error"
    magnitude = max(targets.max(), -targets.min())
    scale = 1.0 if ws.SAFE_LOW < magnitude < ws.SAFE_HIGH else binary_scale(magnitude)
    per_target = {"squared_error": scale, "entropy": 1 / math.log(2)}.get(rules.criterion, 1.0)
    impurity_scale = per_target * scale / n_targets
    return ws.Settings(
        criterion=_CRITERIA.index(rules.criterion),
        splitter=_SPLITTERS.index(rules.splitter),
        max_depth=limit if rules.max_depth is None else min(int(rules.max_depth), limit),
        min_rows_to_split=max(min(int(rules.min_samples_split), limit), 2 * min_leaf_rows),
        min_leaf_rows=min_leaf_rows,
        min_level_rows=min(int(rules.min_level_rows), limit),
        min_weight_share=float(rules.min_weight_fraction_leaf),
        min_impurity_decrease=float(rules.min_impurity_decrease) / max(impurity_scale, 5e-324),
        max_features=int(rules.max_features or len(table.columns)),
        max_leaves=min(int(rules.max_leaf_nodes or 0), limit),
        is_multiway=bool(rules.multiway),
        keeps_gain=bool(
            rules.multiway
            or rules.monotonic is not None
            or rules.criterion == "absolute_error"
            or rules.is_sparse
        ),
        n_targets=n_targets,
        n_entries=n_targets + counts_rows,
        has_class_pairs=max(output_sizes, default=0) > 2,
        direction=np.array(() if rules.monotonic is None else rules.monotonic, np.int8),
        targets=targets if scale == 1 else targets / scale,
        target_scale=scale,
        impurity_scale=impurity_scale,
        class_start=np.cumsum([0, *output_sizes], dtype=np.int64),
    )


def _rows(n_rows: int, settings: ws.Settings) -> ws.Rows:
    amounts = np.empty((n_rows, settings.n_entries, 2))
    amounts[:, settings.n_targets :] = 1.0, 0.0
    pair_offset = np.zeros((n_rows, settings.n_entries), np.int32)
    pair_offset[:, 1:] = np.arange(1, settings.n_entries) * ws.PAIR
    return ws.Rows(np.zeros((n_rows + 3) * ws.LANES, np.int32), amounts, pair_offset)


def _medians(targets: Floats) -> ws.Medians:
    n_rows = len(targets)
    ranks = [np.unique(target, return_inverse=True)[1] for target in targets.T]
    return ws.Medians(
        target_rank=np.ascontiguousarray(np.transpose(ranks), np.int32),
        by_target=np.empty(targets.size, np.int32),
        links=np.empty(2 * n_rows + 4, np.int32),
        costs=np.empty(n_rows),
        medians=np.empty(2 * n_rows),
    )


def allocate(
    table: RankTable, targets: Floats, output_sizes: tuple[int, ...], rules: TreeRules
) -> ws.Work:
    settings = _settings(table, targets, output_sizes, rules)
    n_rows, n_targets = targets.shape
    n_leaves = min(n_rows, 2 ** min(settings.max_depth, 31), settings.max_leaves or n_rows)
    n_nodes = 6 * n_rows if rules.multiway else 2 * n_leaves
    n_classes, n_levels = max(output_sizes, default=0), int(table.columns["n_levels"].max())
    n_pairs = 1 + (sum((size + 1) // 2 for size in output_sizes) or n_targets)
    is_sparse, is_absolute = len(table.entry_start) > 0, rules.criterion == "absolute_error"
    n_short = (n_rows + n_pairs) * (is_sparse and settings.n_entries == 1 and not is_absolute)
    sorting = ws.Sorting(
        reserve(ws.LANES * (n_rows + n_pairs), np.int64), reserve(n_rows + n_pairs, np.int64)
    )
    counts = table.columns["n_levels"]
    level_start = np.append(0, np.cumsum(counts + (counts > 0), dtype=np.int64))
    return ws.Work(
        table=table,
        settings=settings,
        state=np.zeros(1, ws.STATE),
        nodes=reserve(n_nodes, ws.NODE),
        node_values=reserve(n_nodes * n_targets, np.float64),
        bounds=np.empty((n_nodes if len(settings.direction) else 1, 2)),
        pending=reserve(n_nodes + 4, np.int32),
        waiting=np.empty(n_nodes if settings.max_leaves else 0, np.int32),
        splits=reserve(n_nodes // 2, np.int32),
        leaves=reserve(n_nodes // 2 + 1, np.int32),
        row_ids=np.empty(2 * n_rows, np.int32),
        items=reserve(4 * n_rows, np.float64),
        position=np.empty(n_rows * is_sparse, np.int32),
        columns=np.arange(len(table.columns), dtype=np.int32),
        is_constant=np.zeros(len(table.columns), bool),
        lanes=np.zeros(ws.LANES, ws.LANE),
        rows=_rows(n_rows, settings),
        sparse_rows=_rows(n_short, settings),
        sparse_slot=np.zeros(n_short, np.int32),
        totals=reserve(n_pairs * ws.PAIR, np.float64),
        left=reserve(n_pairs * ws.PAIR, np.float64),
        cells=reserve((ws.MAX_CELLS + 1 + ws.SPARE_CELLS) * n_pairs * ws.PAIR, np.float64),
        class_slot=np.full(n_classes, -1, np.int32),
        class_weights=np.zeros(4 * n_classes),
        level_sums=np.zeros(2 * n_levels + 2),
        level_marks=np.zeros(n_levels // 64 + 1, np.int64),
        marked_words=np.zeros(n_levels // 4096 + 1, np.int64),
        level_start=level_start,
        level_keys=np.full(level_start[-1], ws.MISSING, np.int32),
        key_levels=np.empty(level_start[-1], np.int32),
        optimism=np.zeros(len(counts)),
        touched=np.empty(max(n_classes + 1, n_levels + 1, n_short), np.int32),
        set_start=np.zeros(n_nodes + 1 if n_levels else 1, np.int64),
        set_codes=np.empty(4 * n_rows * (n_levels > 0) + 2 * n_levels + 2, np.int32),
        sorting=sorting,
        medians=_medians(targets if is_absolute else targets[:0]),
    )
