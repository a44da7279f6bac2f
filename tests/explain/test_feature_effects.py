import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from dtrees.explain.feature_effects import PartialDependence, compute_partial_dependence
from dtrees.model.features import Feature


def test_grid_of_an_ordered_feature_follows_its_order_with_unseen_categories_last():
    feature = Feature("size", "category", "string", pa.array(["S", "M", "L"]), is_ordered=True)
    X = pa.table({"size": ["L", "A", "S", None, "M"]})
    dependence = compute_partial_dependence(X, [0], [feature], lambda _: np.zeros(5), 20, None)
    assert dependence.grids[0].to_pylist() == ["S", "M", "L", "A"]


def test_plot_labels_the_ten_outputs_with_the_largest_range():
    average = np.array([np.zeros(12), [5, 1, 5, -5, 5, 5, -1, 5, 5, 5, 5, 5]])
    dependence = PartialDependence([Feature("x")], [pa.array([0, 1])], average, "abcdefghijkl")
    ax = dependence.plot(Figure().subplots())
    assert len(ax.lines) == 12
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list("acdefhijkl")
