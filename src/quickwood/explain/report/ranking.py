"""The scores of a ranker, and the queries that it orders worst."""

import numpy as np
from matplotlib.axes import Axes

from quickwood.explain.plots.figures import BLUE, finished
from quickwood.explain.report.bands import draw_lines
from quickwood.explain.report.parts import Chart, Listing, Score, Section, percent
from quickwood.explain.report.scores import score_section
from quickwood.explain.report.study import Study
from quickwood.explain.wording import exact
from quickwood.runtime.arrays import Floats
from quickwood.selection.metrics import ndcg_settings
from quickwood.selection.ranking_metrics import Ranking

_MOST_PLACES, _WORST_QUERIES, _SHOWN_GRADES = 20, 10, 8


def _ranking(study: Study, predictions: Floats) -> Ranking:
    ranking = Ranking.of(study.truth, study.scored.targets[:, 1], predictions, study.weights)
    if not len(ranking.weights):
        raise ValueError("A report on a ranker needs a query whose rows have unequal grades")
    return ranking


def scores(study: Study) -> Section:
    """NDCG beside that of a random order, by the places counted, and from query to query."""
    n_counted, is_linear = ndcg_settings(study.judged.core.model.recipe.parameters)
    ranking, chance = _ranking(study, study.predictions[:, 0]), _ranking(study, 0 * study.truth)
    figures = [
        Score(
            f"NDCG at {n_counted}",
            f"{ranking.ndcg(n_counted, is_linear):.3f}",
            f"1 is perfect; a random order gives {chance.ndcg(n_counted, is_linear):.3f}",
        ),
        Score(
            "Best row first",
            percent(ranking.best_first()),
            f"of the queries with unequal grades ({len(ranking.weights):,}); "
            f"a random order gives {percent(chance.best_first())}",
        ),
    ]
    places = np.arange(min(_MOST_PLACES, ranking.queries.sizes.max())) + 1
    lines = {
        name: np.array([one.ndcg(place, is_linear) for place in places])
        for name, one in (("Model", ranking), ("Random order", chance))
    }

    def draw_spread(ax: Axes) -> None:
        ax.hist(ranking.each_ndcg(n_counted, is_linear).clip(0, 1), 20, range=(0, 1), color=BLUE)
        ax.set(xlabel=f"NDCG at {n_counted}", ylabel="Queries")
        finished(ax)

    def draw_places(ax: Axes) -> None:
        draw_lines(ax, places, lines, "NDCG")
        ax.set_xlabel("Places counted")
        ax.locator_params(axis="x", integer=True)

    charts = [
        Chart("NDCG by depth", "How good the first few places are.", draw_places),
        Chart("NDCG of each query", "A long left tail is queries that go wrong.", draw_spread),
    ]
    return score_section(study, figures, charts)


def worst(study: Study) -> Section:
    """The queries of the lowest NDCG, with their grades in the model's order."""
    ranking = _ranking(study, study.predictions[:, 0])
    each = ranking.each_ndcg(*ndcg_settings(study.judged.core.model.recipe.parameters))
    lines = []
    for query in np.argsort(each, kind="stable")[:_WORST_QUERIES]:
        rows = ranking.queries.rows[slice(*ranking.queries.start[query : query + 2])]
        orders = study.truth[rows], np.sort(study.truth[rows])[::-1]
        shown = (", ".join(map(exact, grades[:_SHOWN_GRADES])) for grades in orders)
        first = study.scored.given_rows[rows].min()
        lines.append([f"{first:,}", f"{len(rows):,}", f"{each[query]:.3f}", *shown])
    header = ["First row", "Rows", "NDCG", "First grades, as ranked", "At best"]
    words = "Each query is named by its first row, counted from 0."
    return Section("Worst-ordered queries", [words], listings=[Listing(header, lines)])
