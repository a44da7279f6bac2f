"""Numpydoc sections that several estimators or methods share, so that each is written once."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

#: Descriptions of the arguments that several methods share. An entry in a method's own "Parameters"
#: section takes precedence.
_SHARED_ARGUMENTS = """
Parameters
----------
X : array-like, sparse matrix, table, path, Dataset or Dask collection
    The input rows. A table is a pandas, Polars or Arrow table or stream. A path is one or more
    files, directories, globs or URLs.
y : array-like, str or list of str
    The targets, or the names of the target columns of `X`. Columns that are named by `y`,
    `sample_weight`, `group` or `base_margin` are not used as features.
sample_weight : array-like or str
    The weight of each row, or the name of the column of `X` that contains it.
group : array-like or str
    The query or group of each row, or the name of the column of `X` that contains it. A validation
    split assigns all rows of a group either to the training set or to the validation set.
base_margin : array-like, str, list of str or 0
    An offset that is added to each margin, or the names of the columns of `X` that contain it.
    In methods other than `fit`, the default is the columns passed to `fit`; 0 means no offset.
drop : str or list of str
    Columns of `X` that are not features.
client : distributed.Client
    The Dask client to run on. With `None`, in-memory input is processed locally, and other input
    uses the default client if there is one.
checkpoint : str or path-like
    A file or URL to save progress to. After an interruption, repeat the call to resume.
read_options : dict or ReadOptions
    Options for reading files, such as `delimiter`, `column_types` and `storage_options`.
destination : str or path-like
    A .parquet, .csv or .csv.gz file, or a directory for Parquet. It is written atomically.
keep : str or list of str
    Columns of `X` to copy to the output.
overwrite : bool
    Whether to replace an existing dtrees output at `destination`.
parts : bool
    Whether the threads or workers write `destination` as a directory of Parquet files, one for each
    partition of `X`. All workers must have access to it.
path : str or path-like
    The file or URL.
storage_options : dict
    Credentials and options for the fsspec filesystem of `path`.
metrics : str or list of str
    The names of the metrics. `None` selects the default metrics of the task and loss.
max_rows : int
    If `X` has more rows than this, a uniform sample of about `max_rows` rows is used.
tree : int
    The index of the tree.
max_depth : int or None
    The number of levels to show; `None` for all.
ax : matplotlib.axes.Axes
    The axes to draw on. `None` creates a figure.
"""
_SECTION_HEADING_PATTERN = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
# Matches `name : type, default=...` and its indented lines. Captures name, type and description.
_ENTRY_PATTERN = re.compile(r"^\**(\w+)(?: : (.*?))?(?:, default=.*)?((?:\n {4}.*)+)", re.MULTILINE)

#: Maps a name to its type and its indented description.
type _Entries = dict[str, tuple[str, str]]


def complete_docstrings[T: Callable[..., Any]](target: T) -> T:
    """Complete the "Parameters" section of a function, or of a class and its public methods.

    A class also inherits the "Parameters" and "Attributes" entries of its base classes. Defaults
    are read from the signature.
    """
    if not isinstance(target, type):
        _complete_docstring(inspect.unwrap(target), [_SHARED_ARGUMENTS])
        return target
    for name, member in vars(target).items():
        if not name.startswith("_") and inspect.isfunction(inspect.unwrap(member)):
            complete_docstrings(member)
    # In reverse method resolution order, so that a subclass's entry overrides that of its base.
    bases = [base for base in target.__mro__[:0:-1] if base.__module__.startswith("dtrees.")]
    _complete_docstring(target, [base.__doc__ for base in bases])
    return target


@functools.cache  # `_SHARED_ARGUMENTS` and the docstrings of base classes are parsed repeatedly.
def parse_entries(docstring: str | None, section: str) -> Mapping[str, tuple[str, str]]:
    """Return the type and description of each name in one section of a numpydoc docstring."""
    text = _split_sections(docstring)[1].get(section, "")
    return {
        name: (type_name, description)
        for name, type_name, description in _ENTRY_PATTERN.findall(text)
    }


def _complete_docstring(
    target: Callable[..., Any], inherited_docstrings: Iterable[str | None]
) -> None:
    summary, sections = _split_sections(target.__doc__)
    parameters: _Entries = {}
    attributes: _Entries = {}
    for docstring in (*inherited_docstrings, target.__doc__):
        parameters.update(parse_entries(docstring, "Parameters"))
        attributes.update(parse_entries(docstring, "Attributes"))
    signature = inspect.signature(target)
    completed_sections = {
        "Parameters": _format_parameters(signature.parameters.values(), parameters),
        "Attributes": _format_attributes(attributes),
    }
    sections = completed_sections | {
        name: text for name, text in sections.items() if name not in completed_sections
    }
    blocks = [f"{name}\n{'-' * len(name)}\n{text}" for name, text in sections.items() if text]
    target.__doc__ = "\n\n".join([summary, *blocks]) + "\n"


def _split_sections(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Return the text before the first section, and the body of each section by heading."""
    summary, *parts = map(
        str.strip, _SECTION_HEADING_PATTERN.split(inspect.cleandoc(docstring or ""))
    )
    return summary, dict(zip(parts[::2], parts[1::2], strict=True))


def _format_parameters(parameters: Iterable[inspect.Parameter], entries: _Entries) -> str:
    lines = []
    for parameter in parameters:
        if parameter.name in entries:
            type_name, description = entries[parameter.name]
            prefix = "**" if parameter.kind is parameter.VAR_KEYWORD else ""
            has_default = parameter.default is not parameter.empty
            default = f", default={parameter.default!r}" if has_default else ""
            lines.append(f"{prefix}{parameter.name} : {type_name}{default}{description}")
    return "\n".join(lines)


def _format_attributes(entries: Mapping[str, tuple[str, str]]) -> str:
    return "\n".join(f"{name} : {type_name}{text}" for name, (type_name, text) in entries.items())
