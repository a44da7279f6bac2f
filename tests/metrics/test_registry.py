import pytest

from dtrees.metrics.registry import get_default_metrics, get_metric
from tests.metrics.blocks import evaluate_metric, make_classification_batch


@pytest.mark.parametrize(
    ("alias", "name", "greater_is_better"),
    [
        ("logloss", "log_loss", False),
        ("error", "error_rate", False),
        ("AUC", "roc_auc", True),
        ("aucpr", "average_precision", True),
    ],
)
def test_alias_keeps_its_name_and_computes_the_same_value(alias, name, greater_is_better):
    metric, batch = get_metric(alias, "binary"), make_classification_batch(2)[0]
    assert (metric.name, metric.greater_is_better) == (alias, greater_is_better)
    assert evaluate_metric(alias, "binary", batch) == evaluate_metric(name, "binary", batch)


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("acuracy", "binary", "no metric 'acuracy'. Did you mean 'accuracy'"),
        ("rmse", "binary", "for regression tasks, not binary"),
        ("f1", "multiclass", "Did you mean 'f1_macro'"),
        ("neg_log_loss", "binary", "Did you mean 'log_loss'"),
        ("ndcg@0", "ranking", "positive integer"),
        ("ndcg@top", "ranking", "cutoff after '@' in 'ndcg@top' must be a number"),
        ("rmse@3", "regression", "Use 'rmse'"),
        ("pinball@90", "regression", "from 0 to 1"),
        ("tweedie@0.5", "regression", "at least 1"),
        ("huber@0", "regression", "positive"),
        (len, "regression", "by its name"),
    ],
)
def test_invalid_name_raises_a_specific_error(name, task, message):
    with pytest.raises(ValueError, match=message):
        get_metric(name, task)


@pytest.mark.parametrize(
    ("task", "link", "options", "expected"),
    [
        ("binary", "logistic", {}, "log_loss"),
        ("binary", "identity", {}, "hinge_loss"),
        ("multiclass", "identity", {"margins_are_probabilities": True}, "log_loss"),
        ("regression", "identity", {}, "r2"),
        ("regression", "identity", {"quantile": 0.9}, "pinball_loss"),
        ("regression", "identity", {"delta": 2.0}, "huber_loss"),
        ("regression", "exp", {"power": 1}, "poisson_deviance"),
        ("regression", "exp", {"power": 1.2}, "tweedie_deviance"),
    ],
)
def test_last_default_metric_depends_on_the_link_and_loss_options(task, link, options, expected):
    assert get_default_metrics(task, link, **options)[-1].name == expected
