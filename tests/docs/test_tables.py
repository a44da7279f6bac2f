"""Check the tables in docs/ against the code that they describe."""

import ast
import fnmatch
import inspect
import re
import tomllib

import pytest

import dtrees
from dtrees.cli.main import commands
from dtrees.estimators.docstrings import parse_entries
from dtrees.losses.pointwise import CLASSIFICATION_LOSSES, REGRESSION_LOSSES
from dtrees.metrics.registry import get_metric
from tests.docs.pages import ROOT, find_code_spans, get_section, parse_tables, read_page

ESTIMATORS = [name for name in dtrees.__all__ if hasattr(getattr(dtrees, name), "fit")]


def normalize_description(description):
    """Remove line breaks, link targets, a final "See <link>." and the final period."""
    text = re.sub(r" See \[[^]]*\]\([^)]*\)\.$", "", " ".join(description.split()))
    return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text).removesuffix(".")


def iter_documented_parameters(estimator):
    """Yield (name, default, description) for each parameter of `estimator` in parameters.md.

    A table applies if `estimator` matches a pattern in the preceding "For `pattern`:" line. A
    default such as "`1`; `2` in `pattern`" is 2 for matching estimators and otherwise 1.
    """

    def matches_estimator(patterns):
        return any(fnmatch.fnmatchcase(estimator, pattern) for pattern in patterns)

    for section in read_page("docs/parameters.md").split("\nFor ")[1:]:
        if matches_estimator(find_code_spans(section.splitlines()[0])):
            for name, defaults, description in parse_tables(section)[0]:
                cases = map(find_code_spans, defaults.split(";"))
                values = [value for value, *scope in cases if not scope or matches_estimator(scope)]
                yield (
                    find_code_spans(name)[0],
                    repr(ast.literal_eval(values[-1])),
                    normalize_description(description),
                )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_parameter_is_listed_once_with_its_default_and_its_docstring(estimator):
    estimator_class = getattr(dtrees, estimator)
    entries = parse_entries(estimator_class.__doc__, "Parameters")
    expected = [
        (name, repr(parameter.default), normalize_description(entries[name][1]))
        for name, parameter in inspect.signature(estimator_class).parameters.items()
    ]
    assert sorted(iter_documented_parameters(estimator)) == sorted(expected)


def test_the_guide_lists_every_loss():
    rows = parse_tables(read_page("docs/guide.md").split("### Losses")[1])[0]
    documented_names = {ast.literal_eval(name) for row in rows for name in find_code_spans(row[0])}
    assert documented_names == {*REGRESSION_LOSSES, *CLASSIFICATION_LOSSES}


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("multiclass", [0]),
        ("binary", [0, 1]),
        ("regression", [2]),
        ("ranking", [3]),
        ("multilabel", [4]),
        ("multiquantile", [2, 5]),
        ("soft-label", [2, 6]),
    ],
)
def test_the_guide_lists_every_metric(task, rows):
    (table,) = parse_tables(get_section("docs/guide.md", "Metrics"))
    documented_names = {name for row in rows for name in find_code_spans(table[row][1])} - {
        "classes_"
    }
    with pytest.raises(ValueError, match="The choices are") as exc_info:
        get_metric("unknown", task)
    assert documented_names == set(
        str(exc_info.value).split("The choices are ")[1].rstrip(".").split(", ")
    )


def test_the_command_line_page_names_every_command_and_option():
    page = read_page("docs/command-line.md")
    assert {find_code_spans(row[0])[0].split()[0] for row in parse_tables(page)[0]} == set(
        commands.commands
    )
    options = [option for command in commands.commands.values() for option in command.params]
    names = {name for option in options for name in option.opts + option.secondary_opts}
    flags = {name for name in names if name.startswith("--")}
    assert set(re.findall(r"--[a-z][a-z-]*", page)) == flags | {"--help"}


def test_documented_import_layers_match_the_import_linter_contract():
    linter = tomllib.loads(read_page("pyproject.toml"))["tool"]["importlinter"]
    (contract,) = (item for item in linter["contracts"] if item.get("containers") == ["dtrees"])
    layers, packages = parse_tables(get_section("docs/architecture.md", "Imports"))
    documented = [find_code_spans(row[0]) for row in layers]
    assert documented == [re.findall(r"\w+", layer) for layer in contract["layers"]]
    directories = {path.parent.name for path in ROOT.glob("dtrees/*/__init__.py")}
    assert {name for layer in documented for name in layer} == directories
    assert ["dtrees", *(find_code_spans(row[0])[0] for row in packages)] == linter["root_packages"]
