"""The plots and the notebook summary of fitted estimators."""

import functools
import itertools
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

from tests.estimators.fitted_models import (
    ESTIMATOR_NAMES,
    FEATURES,
    TRAIN,
    get_fitted_model,
    make_estimator,
)

pytestmark = pytest.mark.usefixtures("single_thread")

# These are invalid mathtext, so rendering raises unless they are treated as literal text.
MARKUP_FEATURE = "$a^$ <b>größe</b>"
MARKUP_CATEGORY = "$5_$ Рим"
MARKUP_LABEL = "_$y^$ <i>"
ROWS = TRAIN.rename(columns={"size": MARKUP_FEATURE, "noise": "long " * 60}).replace(
    "Rome", MARKUP_CATEGORY
)
X, Y = ROWS.iloc[:, : len(FEATURES)], np.array(["low", "mid", MARKUP_LABEL])[ROWS.grade]


@pytest.fixture(autouse=True)
def use_headless_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@functools.cache
def get_classifier(is_binary=False):
    y = Y == MARKUP_LABEL if is_binary else Y
    return make_estimator("GradientBoostingClassifier", max_depth=3).fit(X, y, eval_set=(X, y))


def render_text(ax):
    ax.figure.canvas.draw()
    return "\n".join(text.get_text() for text in ax.figure.findobj(Text))


@pytest.mark.parametrize(
    ("make_plot", "expected"),
    [
        (lambda model: model.plot_tree(2), "$a^$"),
        (lambda model: model.plot_importance("cover"), MARKUP_FEATURE),
        (lambda model: model.plot_importance(model.permutation_importances(X, Y)), MARKUP_FEATURE),
        (lambda model: model.partial_dependence(X, "town").plot(), MARKUP_CATEGORY),
        (lambda model: model.partial_dependence(X, "day").plot(), MARKUP_LABEL),
        (lambda model: model.evaluate(X, Y).plot_confusion_matrix(), MARKUP_LABEL),
    ],
)
def test_names_are_rendered_as_literal_text(make_plot, expected):
    assert expected in render_text(make_plot(get_classifier()))


def test_a_heatmap_renders_feature_names_as_literal_text():
    model = get_classifier(is_binary=True)
    dependence = model.partial_dependence(X, [MARKUP_FEATURE, "town"], n_points=4)
    assert MARKUP_FEATURE in render_text(dependence.plot())


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_a_tree_has_a_box_for_each_node_and_none_overlap(name):
    ax = get_fitted_model(name).plot_tree(max_depth=3)
    ax.figure.canvas.draw()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert len(boxes) == get_fitted_model(name).to_graphviz(max_depth=3).count("cover")
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_plotted_values_match_importances_and_metrics():
    bar_widths = [bar.get_width() for bar in get_classifier().plot_importance().patches]
    assert bar_widths == sorted(get_classifier().feature_importances_, reverse=True)
    (curve,) = get_classifier().plot_learning_curves().lines
    assert list(curve.get_ydata()) == get_classifier().evals_result_["validation_0"]["log_loss"]
    report = get_classifier(is_binary=True).evaluate(X, Y == MARKUP_LABEL)
    x, y = report.plot_roc_curve().lines[-1].get_data()
    assert np.trapezoid(y, x) == pytest.approx(report["roc_auc"], abs=0.002)


@pytest.mark.parametrize(
    ("make_plot", "message"),
    [
        (lambda: get_fitted_model("GradientBoostingRegressor").plot_learning_curves(), "eval_set"),
        (lambda: get_classifier().plot_learning_curves("accuracy"), "eval_metric"),
        (lambda: get_classifier().plot_importance("weight"), "'gain', 'count'"),
        (lambda: get_classifier().evaluate(X, Y).plot_roc_curve(), "two classes"),
        (
            lambda: get_classifier().evaluate(X, Y, metrics="log_loss").plot_confusion_matrix(),
            "accuracy",
        ),
    ],
)
def test_a_plot_raises_if_its_data_is_unavailable(make_plot, message):
    with pytest.raises(ValueError, match=message):
        make_plot()


@pytest.mark.filterwarnings("ignore:::shap")
def test_the_shap_package_plots_an_explanation():
    import shap

    explanation = get_classifier(is_binary=True).shap_values(X[:50]).to_shap()
    for plot, plot_input in [
        (shap.plots.beeswarm, explanation),
        (shap.plots.waterfall, explanation[0]),
        (shap.plots.bar, get_classifier().shap_values(X[:50]).to_shap()[:, :, 2]),
    ]:
        pyplot.figure()
        plot(plot_input, show=False)
        assert "größe" in render_text(pyplot.gca())


def test_the_notebook_summary_escapes_html():
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(get_classifier()._repr_mimebundle_()["text/html"])
    assert MARKUP_FEATURE in texts
    assert f"{MARKUP_LABEL}, low, mid" in texts
    assert not tags & {"b", "i"}
    assert "max_depth" in make_estimator("GradientBoostingRegressor")._repr_html_()
