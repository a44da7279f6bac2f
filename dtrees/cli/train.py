"""The `train` command, which infers the task from the target unless --task is passed.

NumPy and Arrow are imported inside functions, so that `dtrees --help` starts quickly.
"""

import ast
import difflib
import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

import dtrees
from dtrees.cli import options
from dtrees.cli.options import check_output_path, is_model_file, print_result
from dtrees_storage.urls import redact_secrets

if TYPE_CHECKING:
    from dtrees.data.column_selection import ColumnSelection
    from dtrees.data.partitions import PartitionedInput

#: An estimator's class name is the prefix for --model followed by the suffix for --task.
_CLASS_PREFIXES = {
    "boosting": "GradientBoosting",
    "forest": "RandomForest",
    "extra-trees": "ExtraTrees",
    "bagging": "Bagging",
    "adaboost": "AdaBoost",
    "tree": "DecisionTree",
}
_CLASS_SUFFIXES = {"classification": "Classifier", "regression": "Regressor", "ranking": "Ranker"}
#: An integer target with more distinct values than this is inferred to be a regression target.
_MAX_NUMERIC_CLASSES = 20


@click.command()
@options.data_argument
@options.target_option
@click.option("--out", metavar="MODEL", required=True, help="The model file to write.")
@click.option(
    "--model",
    "model_type",
    type=click.Choice(list(_CLASS_PREFIXES)),
    help="The model type; boosting by default.",
)
@click.option(
    "--task", type=click.Choice(list(_CLASS_SUFFIXES)), help="Inferred from the target by default."
)
@click.option(
    "--set",
    "assignments",
    metavar="NAME=VALUE",
    multiple=True,
    help="Any parameter of the estimator, such as max_depth=8. Repeatable.",
)
@click.option(
    "--eval-set",
    metavar="DATA",
    multiple=True,
    help="Validation data for early stopping. Repeatable.",
)
@options.make_filter_option(
    "--eval-where", "eval_filter", "Validate on the matching rows of --eval-set, or else of DATA."
)
@click.option(
    "--checkpoint", metavar="FILE", help="Save progress here. Rerun the command to resume."
)
@click.option(
    "--report", "should_print_report", is_flag=True, help="Also print the time by phase and worker."
)
@options.drop_option
@options.metadata_options
@options.overwrite_option
@options.read_options
@options.execution_options
@options.json_option
@options.quiet_option
def train(
    data: tuple[str, ...],
    target: tuple[str, ...],
    out: str,
    model_type: str | None,
    task: str | None,
    assignments: tuple[str, ...],
    eval_set: tuple[str, ...],
    eval_filter: Any,
    checkpoint: str | None,
    should_print_report: bool,
    drop: tuple[str, ...],
    metadata_columns: dict[str, Any],
    overwrite: bool,
    read_options: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
) -> None:
    """Train a model and save it."""
    output_exists = check_output_path(out, overwrite, [*data, *eval_set])
    if output_exists and not is_model_file(out):
        raise FileExistsError(f"{out} exists and is not a model. Choose another --out.")
    parameters = {
        name: _parse_value(text) for name, text in options.parse_pairs("--set", assignments).items()
    }
    y = options.unwrap_single_name(target)
    eval_inputs: Sequence[str | list[str]] = eval_set
    if eval_filter is not None and not eval_set:
        if "filters" not in read_options:
            raise click.UsageError(
                "--eval-where selects rows of DATA that would also be training rows. Exclude them "
                "with --where, or pass --eval-set."
            )
        eval_inputs = [list(data)]
    eval_sets = [{"X": X, "y": y, "filters": eval_filter} for X in eval_inputs]
    fit_options = {"eval_set": eval_sets, "checkpoint": checkpoint}
    fit_arguments = metadata_columns | {name: value for name, value in fit_options.items() if value}
    with execution.open_client(quiet) as client:
        execution_parameters = {**execution.resource_parameters, "verbose": not quiet}
        if output_exists and parameters.get("warm_start"):
            model = dtrees.load(out)
            model_type, task = _get_type_and_task(model, model_type, task)
        else:
            model_type = model_type or "boosting"
            task = task or _infer_task(
                data, target, model_type, parameters, read_options, execution, client
            )
            model = _make_estimator(model_type, task)
        _set_parameters(model, execution_parameters | parameters)
        _check_fit_arguments(model, model_type, fit_arguments)
        model.fit(
            list(data), y, drop=drop, client=client, read_options=read_options, **fit_arguments
        )
    model.save(out)
    _print_summary(model, task, out, should_print_report, should_print_json)


def _parse_value(text: str) -> Any:
    """Parse a Python or JSON literal. Return any other `text` unchanged."""
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except ValueError, SyntaxError, TypeError:
            continue
    return text


def _infer_task(
    data: Sequence[str],
    target: Sequence[str],
    model_type: str,
    parameters: Mapping[str, Any],
    read_options: Mapping[str, Any],
    execution: options.ExecutionOptions,
    client: Any,
) -> str:
    from dtrees.losses.pointwise import CLASSIFICATION_LOSSES, REGRESSION_LOSSES

    loss = str(parameters.get("loss"))
    if loss in REGRESSION_LOSSES.keys() - CLASSIFICATION_LOSSES.keys():
        task, reason = "regression", f"the loss is {loss}"
    elif len(target) > 1:
        task, reason = "regression", "there are several targets"
        if model_type == "boosting" and all(
            _scan_target(data, name, read_options, execution, client)[0] <= {0, 1}
            for name in target
        ):
            task, reason = "classification", "all targets are binary labels"
    else:
        values, n_rows = _scan_target(data, target[0], read_options, execution, client)
        if not values:
            flags = "--where and --target" if "filters" in read_options else "the data and --target"
            raise ValueError(f"The target {target[0]!r} has no values. Check {flags}.")
        task, description = _infer_task_from_values(values, n_rows)
        reason = f"{target[0]!r} contains {description}"
    note = f"Task: {task}, since {reason}. Choose another with --task."
    click.echo(redact_secrets(note), err=True)
    return task


def _infer_task_from_values(values: set[Any], n_rows: int) -> tuple[str, str]:
    """Return the task, and the property of the target's distinct `values` that determined it."""
    if any(isinstance(value, bool) or not isinstance(value, int | float) for value in values):
        return "classification", "labels"
    if any(value % 1 for value in values):
        return "regression", "non-integer numbers"
    if len(values) > _MAX_NUMERIC_CLASSES:
        return "regression", f"more than {_MAX_NUMERIC_CLASSES} distinct numbers"
    if len(values) > max(2, n_rows // 2):
        return "regression", "mostly distinct numbers"
    return "classification", f"only {len(values)} distinct integers"


def _scan_target(
    paths: Sequence[str],
    target: str,
    read_options: Mapping[str, Any],
    execution: options.ExecutionOptions,
    client: Any,
) -> tuple[set[Any], int]:
    """Return the results of `_collect_distinct_values`, merged over all partitions."""
    from dtrees.data.column_selection import ColumnSelection
    from dtrees.data.header import inspect_input
    from dtrees.data.partitions import Resources, run_with_partitions
    from dtrees_storage.resources import resolve_thread_count
    from dtrees_storage.sources.options import ReadOptions
    from dtrees_storage.sources.schema import match_columns

    def scan_partitions(partitioned_input: PartitionedInput) -> list[tuple[set[Any], int]]:
        collect_values = functools.partial(_collect_distinct_values, partitioned_input.selection)
        return partitioned_input.map_partitions("scan", collect_values, executor)

    n_threads = resolve_thread_count(execution.n_jobs)
    executor = Resources(client, execution.memory_budget, n_threads).make_executor()
    parsed_options = ReadOptions(**read_options)
    X, header = inspect_input(list(paths), parsed_options)
    names = match_columns([target], header.names)
    results = run_with_partitions(
        X, ColumnSelection(names, names), parsed_options, executor, scan_partitions
    )
    return set().union(*(values for values, _ in results)), sum(n_rows for _, n_rows in results)


def _collect_distinct_values(
    selection: ColumnSelection, partition: Any, block_bytes: int
) -> tuple[set[Any], int]:
    """Return the partition's distinct non-null target values, and the number of rows read.

    Reading stops once there are more than `_MAX_NUMERIC_CLASSES` distinct values.
    """
    import pyarrow.compute as pc

    from dtrees.data.metadata_columns import decode_metadata_column
    from dtrees.data.partitions import read_chunks

    values: set[Any] = set()
    n_rows = 0
    for chunk in read_chunks(partition, selection, block_bytes):
        chunk_values = decode_metadata_column(chunk.column(0)).unique()
        chunk_values = chunk_values.filter(pc.invert(chunk_values.is_null(nan_is_null=True)))
        values.update(chunk_values[: _MAX_NUMERIC_CLASSES + 1].to_pylist())
        n_rows += len(chunk)
        if len(values) > _MAX_NUMERIC_CLASSES:
            break
    return values, n_rows


def _make_estimator(model_type: str, task: str) -> Any:
    if task == "ranking" and model_type != "boosting":
        raise click.UsageError(f"--task ranking requires --model boosting, not {model_type}.")
    return getattr(dtrees, _CLASS_PREFIXES[model_type] + _CLASS_SUFFIXES[task])()


def _get_type_and_task(model: Any, model_type: str | None, task: str | None) -> tuple[str, str]:
    """Return the model type and task of `model`. Raise if --model or --task contradicts them."""
    name = type(model).__name__
    actual_type = next(key for key, prefix in _CLASS_PREFIXES.items() if name.startswith(prefix))
    if model_type not in (None, actual_type) or task not in (None, model._task):
        raise click.UsageError(
            f"warm_start adds trees to the {name} in --out, so --model must be {actual_type} and "
            f"--task must be {model._task}. Choose another --out to train a new model."
        )
    return actual_type, model._task


def _set_parameters(model: Any, parameters: Mapping[str, Any]) -> None:
    valid_names = list(model.get_params())
    for name in parameters.keys() - valid_names:
        matches = difflib.get_close_matches(name, valid_names, 1)
        hint = (
            f"Did you mean {matches[0]!r}?" if matches else f"Use one of {', '.join(valid_names)}."
        )
        raise click.UsageError(f"{type(model).__name__} has no parameter {name!r}. {hint}")
    model.set_params(**parameters)


def _check_fit_arguments(model: Any, model_type: str, arguments: Mapping[str, Any]) -> None:
    """Raise UsageError if `model.fit` does not accept one of `arguments`."""
    for name in arguments.keys() - inspect.signature(model.fit).parameters:
        flags = "--eval-set or --eval-where" if name == "eval_set" else f"--{name}"
        raise click.UsageError(f"--model {model_type} does not support {flags.replace('_', '-')}.")


def _print_summary(
    model: Any, task: str, path: str, should_print_report: bool, should_print_json: bool
) -> None:
    seconds = model.fit_report_.seconds
    name, n_trees = type(model).__name__, len(model.ensemble_.trees)
    # Without early stopping, best_iteration is 0, so the index -1 below selects the last round.
    best_iteration = getattr(model, "best_iteration_", None) or 0
    validation_metrics = {
        set_name: {metric: values[best_iteration - 1] for metric, values in metrics.items()}
        for set_name, metrics in getattr(model, "evals_result_", {}).items()
    }
    if hasattr(model, "oob_score_"):
        validation_metrics["out_of_bag"] = {model._score_metric: model.oob_score_}
    lines = [
        f"{set_name} {metric}: {value:.5g}"
        for set_name, metrics in validation_metrics.items()
        for metric, value in metrics.items()
    ]
    statistics_text = (
        f"trees: {n_trees:,}, features: {model.n_features_in_:,}, seconds: {seconds:.1f}"
    )
    result = {"model": path, "estimator": name, "task": task, "n_trees": n_trees}
    result |= {
        "n_features": model.n_features_in_,
        "seconds": seconds,
        "validation": validation_metrics,
    }
    if should_print_report:
        result["report"] = model.fit_report_.to_dict()
        lines += ["", repr(model.fit_report_)]
    print_result(
        result,
        "\n".join([f"Saved a {name} to {path} ({statistics_text}).", *lines]),
        should_print_json,
    )
