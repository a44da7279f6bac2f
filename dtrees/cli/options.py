"""The options that several commands share, and the functions that apply them."""

import contextlib
import functools
import importlib.util
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

import dtrees
from dtrees.cli import interrupts
from dtrees_storage.progress import show_task_progress
from dtrees_storage.urls import open_filesystem, redact_secrets

if TYPE_CHECKING:
    from distributed import Client

type Command = Callable[..., Any]

#: The result keys whose values are paths or URLs, which may contain credentials.
_LOCATION_KEYS = {"model", "out", "path", "plot"}

model_argument = click.argument("model_path", metavar="MODEL")
data_argument = click.argument("data", nargs=-1, required=True)
target_option = click.option(
    "--target", metavar="COLUMN", multiple=True, required=True, help="The column to predict."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
json_option = click.option(
    "--json", "should_print_json", is_flag=True, help="Print the result as JSON."
)
quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")


@dataclass(frozen=True)
class ExecutionOptions:
    """The values of the options that select a cluster, limit resources and set the log level."""

    scheduler: str | None
    workers: int | None
    memory_budget: str | None
    n_jobs: int | None
    log_level: str = "warning"

    @property
    def resource_parameters(self) -> dict[str, Any]:
        return {"memory_budget": self.memory_budget, "n_jobs": self.n_jobs}

    @contextlib.contextmanager
    def open_client(self, quiet: bool = False) -> Iterator[Client | None]:
        """Yield a Dask client, or None to run locally, and print the log meanwhile."""
        if self.scheduler and self.workers:
            raise click.UsageError("Pass --scheduler or --workers, not both.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(_print_log(self.log_level))
            client = None
            if self.workers:
                client = stack.enter_context(open_local_cluster(self.workers))
            elif self.scheduler:
                from distributed import Client

                client = stack.enter_context(Client(self.scheduler))
                stack.callback(interrupts.exit_if_interrupted)
            if client and not quiet:
                _print_dashboard_link(client, is_local=bool(self.workers))
            yield client


@contextlib.contextmanager
def open_local_cluster(n_workers: int) -> Iterator[Client]:
    """Yield the client of `n_workers` new processes, whose files are in a scratch directory."""
    import dask
    from distributed import Client, LocalCluster

    from dtrees_storage.temporary import ScratchDirectories

    # Dask logs harmless tracebacks when a cluster closes, so show its log only on request.
    is_verbose = logging.getLogger("dtrees").isEnabledFor(logging.INFO)
    # A Dask port allows remote code execution, so listen on loopback only.
    start_cluster = functools.partial(
        LocalCluster,
        n_workers=n_workers,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.WARNING if is_verbose else logging.CRITICAL,
    )
    # After Ctrl-C, the resource tracker would warn about the semaphores of the killed workers.
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))
    with contextlib.ExitStack() as stack:
        try:
            directory = stack.enter_context(ScratchDirectories()).directories[0]
            stack.enter_context(dask.config.set({"temporary-directory": str(directory)}))
            cluster = stack.enter_context(interrupts.call_with_interrupts_blocked(start_cluster))
            yield stack.enter_context(Client(cluster))
        finally:
            interrupts.exit_if_interrupted()


def _print_dashboard_link(client: Client, is_local: bool) -> None:
    remark = " (requires bokeh)" if is_local and not importlib.util.find_spec("bokeh") else ""
    with contextlib.suppress(KeyError):  # The scheduler was started without a dashboard.
        if link := client.dashboard_link:
            click.echo(f"Dashboard: {redact_secrets(link)}{remark}", err=True)


@contextlib.contextmanager
def _print_log(level_name: str) -> Iterator[None]:
    """Print the records of the `dtrees` logger to stderr."""
    logger, handler = logging.getLogger("dtrees"), logging.StreamHandler()
    erase_bar = "\x1b[K" if sys.stderr and sys.stderr.isatty() else ""
    prefix = "" if level_name == "warning" else "%(asctime)s %(levelname)s "
    handler.setFormatter(logging.Formatter(f"{erase_bar}{prefix}%(message)s", "%H:%M:%S"))
    previous_level = logger.level
    logger.setLevel(level_name.upper())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def parse_pairs(
    flag: str, values: Sequence[str], split: Callable[[str, str], Sequence[str]] = str.partition
) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of option `flag`."""
    parts = [split(value, "=") for value in values]
    if not all(name and separator for name, separator, _ in parts):
        raise click.UsageError(f"{flag} takes NAME=VALUE, not {' '.join(values)!r}.")
    return {name: value for name, _, value in parts}


def _make_option_group(name: str, collect: Callable[..., Any], **options: Command) -> Command:
    """Return a decorator that adds the Click `options` to a command.

    The command receives one argument, `name`, whose value is `collect(**option_values)`.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> Any:
            option_values = {key: arguments.pop(key) for key in options}
            return command(**arguments, **{name: collect(**option_values)})

        decorated: Command = wrapper
        for option in reversed(options.values()):
            decorated = option(decorated)
        return decorated

    return decorate


def make_filter_option(flag: str, name: str, help: str, *, required: bool = False) -> Command:
    """Return an option whose value is a parsed filter, or None if the option is omitted."""
    return click.option(
        flag,
        name,
        metavar="FILTER",
        multiple=True,  # Otherwise Click would silently discard all but the last condition.
        required=required,
        callback=_parse_conditions,
        help=f"{help} If repeated, all must match.",
    )


def _parse_conditions(_context: Any, _option: Any, conditions: Sequence[str]) -> Any:
    if not conditions:
        return None
    from dtrees_storage.filters import parse_where

    try:
        for condition in conditions:  # An error then refers to the text as it was typed.
            parse_where(condition)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    return parse_where(" and ".join(f"({condition})" for condition in conditions))


def _collect_read_options(filters: Any, **values: Any) -> dict[str, Any]:
    values["column_types"] = parse_pairs("--column-type", values["column_types"], str.rpartition)
    values["format"] = values.pop("input_format")
    if values["delimiter"] in ("tab", r"\t"):
        values["delimiter"] = "\t"
    options = {name: value for name, value in values.items() if value not in (None, (), {})}
    return options if filters is None else options | {"filters": filters}


def _collect_metadata_columns(no_base_margin: bool, **columns: Any) -> dict[str, Any]:
    if no_base_margin and columns["base_margin"]:
        raise click.UsageError("Pass --base-margin or --no-base-margin, not both.")
    arguments = {argument: names for argument, names in columns.items() if names}
    return arguments | {"base_margin": 0} if no_base_margin else arguments


def _make_repeated_option(flag: str, name: str, metavar: str, help: str) -> Command:
    return click.option(flag, name, metavar=metavar, multiple=True, help=f"{help} Repeatable.")


read_options = _make_option_group(
    "read_options",
    _collect_read_options,
    filters=make_filter_option(
        "--where", "filters", """Read only matching rows: "day >= '2024-03-01' and price < 5"."""
    ),
    input_format=click.option(
        "--input-format", metavar="NAME", help="parquet, arrow, csv, jsonl, libsvm or zarr."
    ),
    delimiter=click.option("--delimiter", metavar="CHAR", help=r"One character, 'tab' or '\s+'."),
    header=click.option(
        "--header/--no-header", default=None, help="Without a header, columns are x0, x1, ..."
    ),
    column_names=_make_repeated_option(
        "--column-name", "column_names", "NAME", "A column name, in column order."
    ),
    skip_rows=click.option(
        "--skip-rows", type=int, metavar="N", help="Lines to skip above the header."
    ),
    encoding=click.option(
        "--encoding", metavar="NAME", help="The text encoding; UTF-8 by default."
    ),
    decimal=click.option("--decimal", metavar="CHAR", help="The decimal separator."),
    thousands=click.option("--thousands", metavar="CHAR", help="The thousands separator."),
    date_format=click.option(
        "--date-format", metavar="PATTERN", help="A date format, such as %d/%m/%Y."
    ),
    missing_values=_make_repeated_option(
        "--missing-value", "missing_values", "TEXT", "Text that marks a missing value."
    ),
    column_types=_make_repeated_option(
        "--column-type", "column_types", "NAME=TYPE", "A column's type: text, number or time."
    ),
    delta_version=click.option(
        "--delta-version",
        type=click.IntRange(0),
        metavar="N",
        help="The version of a Delta Lake table; the latest by default.",
    ),
)
execution_options = _make_option_group(
    "execution",
    ExecutionOptions,
    scheduler=click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    workers=click.option(
        "--workers", type=click.IntRange(1), metavar="N", help="Run on N local Dask workers."
    ),
    memory_budget=click.option(
        "--memory-budget", metavar="SIZE", help="Memory limit per process, such as 2GB."
    ),
    n_jobs=click.option(
        "--n-jobs", type=int, metavar="N", help="The thread count; all cores by default."
    ),
    log_level=click.option(
        "--log-level",
        type=click.Choice(["warning", "info", "debug"], case_sensitive=False),
        default="warning",
        help="info adds the plan, paging and resumes to the warnings.",
    ),
)
_BASE_MARGIN_OPTIONS = {
    "base_margin": _make_repeated_option(
        "--base-margin", "base_margin", "COLUMN", "The offset column of one output."
    ),
    "no_base_margin": click.option(
        "--no-base-margin", is_flag=True, help="Omit the offset that was used in training."
    ),
}
base_margin_options = _make_option_group(
    "metadata_columns", _collect_metadata_columns, **_BASE_MARGIN_OPTIONS
)
metadata_options = _make_option_group(
    "metadata_columns",
    _collect_metadata_columns,
    sample_weight=click.option(
        "--sample-weight", metavar="COLUMN", help="The sample weight column."
    ),
    group=click.option("--group", metavar="COLUMN", help="The query or group ID column."),
    **_BASE_MARGIN_OPTIONS,
)
drop_option = _make_repeated_option("--drop", "drop", "COLUMN", "A column to exclude.")
keep_option = _make_repeated_option("--keep", "keep", "COLUMN", "A column to copy to the output.")


def unwrap_single_name(names: Sequence[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else list(names)


def load_model(path: str, execution: ExecutionOptions) -> Any:
    return dtrees.load(path).set_params(**execution.resource_parameters)


def is_model_file(location: str) -> bool:
    """Return whether `location` is a file that starts with the magic bytes of a model file."""
    from dtrees.model.serialization import MAGIC

    filesystem, path = open_filesystem(location)
    return filesystem.isfile(path) and filesystem.read_bytes(path, 0, len(MAGIC)) == MAGIC


def check_output_path(
    location: str, overwrite: bool, inputs: Sequence[str], flag: str = "--out"
) -> bool:
    """Raise OSError if `location` must not be written. Otherwise return whether it exists."""
    from dtrees_storage.atomic import get_local_path

    filesystem, path = open_filesystem(location)
    if local_path := get_local_path(location):
        if not local_path.parent.is_dir():
            raise FileNotFoundError(
                f"Directory {local_path.parent} does not exist. Create it first."
            )
        input_paths = filter(None, map(get_local_path, inputs))
        if local_path.exists() and any(
            input_path.exists() and input_path.samefile(local_path) for input_path in input_paths
        ):
            raise FileExistsError(f"{location} is an input of this command. Choose another {flag}.")
    if filesystem.isdir(path):
        raise IsADirectoryError(f"{location} is a directory. Pass a file name as {flag}.")
    if filesystem.exists(path) and not overwrite:
        raise FileExistsError(f"{location} exists. Pass --overwrite to replace it.")
    return filesystem.exists(path)


def show_progress(phase: str, quiet: bool) -> contextlib.AbstractContextManager[None]:
    return show_task_progress(phase, verbose=not quiet)


def print_result(result: Mapping[str, Any], text: str, should_print_json: bool) -> None:
    """Print a command's only stdout: `result` as JSON if `should_print_json`, or else `text`."""
    # Redact only the paths. A category or column name that is a URL must be printed unchanged.
    for key in result.keys() & _LOCATION_KEYS:
        location = redact_secrets(result[key])
        text, result = text.replace(result[key], location), {**result, key: location}
    click.echo(json.dumps(_replace_non_finite(result), default=str) if should_print_json else text)


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON does not support, with None."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
