"""The public API has complete numpydoc docstrings, and their examples run."""

import doctest
import inspect

import numpy as np
import pytest

import dtrees
from dtrees.estimators.docstrings import complete_docstrings, parse_entries

ESTIMATORS = [
    value for name in dtrees.__all__ if hasattr(value := getattr(dtrees, name), "get_params")
]


def get_public_methods(instance):
    names = (name for name in dir(type(instance)) if not name.startswith("_"))
    methods = filter(inspect.ismethod, (getattr(instance, name, None) for name in names))
    return [method for method in methods if method.__module__.startswith("dtrees")]


def get_parameter_names(function):
    parameters = inspect.signature(function).parameters
    return [name for name in parameters if name != "self"]


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_every_argument_of_every_method_is_described(estimator_class):
    methods = get_public_methods(estimator_class())
    assert len(methods) > 15
    for target in [estimator_class, *methods]:
        assert inspect.getdoc(target).splitlines()[0].endswith(".")
        assert list(parse_entries(target.__doc__, "Parameters")) == get_parameter_names(target)


@pytest.mark.parametrize("name", ["cross_validate", "ingest", "load", "open_dataset"])
def test_every_argument_of_every_function_is_described(name):
    function = getattr(dtrees, name)
    assert set(parse_entries(function.__doc__, "Parameters")) == set(get_parameter_names(function))


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_the_example_runs_and_every_fitted_attribute_is_described(estimator_class):
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner()
    example = parser.get_doctest(estimator_class.__doc__, {}, estimator_class.__name__, None, None)
    assert runner.run(example, clear_globs=False) == (0, len(example.examples))
    fitted_attributes = {name for name in vars(example.globs["model"]) if name.endswith("_")}
    assert (
        {"ensemble_"}
        < fitted_attributes
        <= set(parse_entries(estimator_class.__doc__, "Attributes"))
    )


def test_shared_and_function_specific_entries_are_merged_in_signature_order():
    @complete_docstrings
    def compute_mean(values, *, keep=(), overwrite=False):
        """Compute the mean.

        Parameters
        ----------
        overwrite : bool
            Replaces the shared entry.
        values : ndarray
            The values.

        Returns
        -------
        float
        """
        return np.mean(values)

    assert compute_mean.__doc__.splitlines() == [
        "Compute the mean.",
        "",
        "Parameters",
        "----------",
        "values : ndarray",
        "    The values.",
        "keep : str or list of str, default=()",
        "    Columns of `X` to copy to the output.",
        "overwrite : bool, default=False",
        "    Replaces the shared entry.",
        "",
        "Returns",
        "-------",
        "float",
    ]
