"""The implementation of the commands that have no module of their own."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import click

import dtrees
from dtrees.cli import options
from dtrees.cli.options import (
    check_output_path,
    is_model_file,
    load_model,
    print_result,
    show_progress,
)

_EXPORT_FORMATS_BY_SUFFIX = {"json": "xgboost", "onnx": "onnx"}
_PLOT_FORMATS = ("png", "svg", "pdf")
_MAX_FIELD_LENGTH = 60


@click.command()
@options.data_argument
@click.option(
    "--out",
    metavar="ROOT",
    multiple=True,
    required=True,
    help="A directory or URL. Repeat for each disk.",
)
@click.option(
    "--shard-key", metavar="COLUMN", help="Rows with equal keys are stored in the same shard."
)
@click.option("--n-shards", type=int, metavar="N", help="Chosen from the data size by default.")
@options.drop_option
@options.overwrite_option
@options.read_options
@options.execution_options
@options.json_option
@options.quiet_option
def ingest(
    data: tuple[str, ...],
    out: tuple[str, ...],
    read_options: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
    **arguments: Any,
) -> None:
    """Convert DATA to a dataset, which later commands read faster."""
    arguments |= execution.resource_parameters | read_options
    with execution.open_client(quiet) as client, show_progress("ingesting", quiet):
        dataset = dtrees.ingest(list(data), list(out), client=client, **arguments)
    _print_dataset(dataset, should_print_json)


@click.command()
@click.argument("path")
@options.read_options
@options.json_option
def info(path: str, read_options: dict[str, Any], should_print_json: bool) -> None:
    """Describe a model, a dataset, or the columns of data files."""
    from dtrees_storage.dataset.dataset import is_dataset
    from dtrees_storage.sources.discovery import open_source
    from dtrees_storage.sources.options import ReadOptions

    if is_model_file(path):
        _print_model(dtrees.load(path), should_print_json)
    elif is_dataset(path):
        dataset, filters = dtrees.open_dataset(path), read_options.get("filters")
        _print_dataset(dataset if filters is None else dataset.filter(filters), should_print_json)
    else:
        columns = _describe_columns(open_source(path, ReadOptions(**read_options)).schema)
        print_result({"columns": columns}, _format_rows(columns), should_print_json)


@click.command()
@click.argument("path")
@options.json_option
def verify(path: str, should_print_json: bool) -> None:
    """Read an entire dataset or model, and fail if it is corrupt."""
    if is_model_file(path):
        dtrees.load(path)
    else:
        dtrees.open_dataset(path).verify()
    print_result({"path": path, "intact": True}, f"{path} is intact.", should_print_json)


def _print_dataset(dataset: dtrees.Dataset, should_print_json: bool) -> None:
    attribute_names = ("n_rows", "n_shards", "shard_key", "roots")
    result = {name: getattr(dataset, name) for name in attribute_names}
    print_result(
        result | {"columns": _describe_columns(dataset.schema)}, repr(dataset), should_print_json
    )


def _print_model(model: Any, should_print_json: bool) -> None:
    ensemble, output_lists = model.ensemble_, model._get_output_lists()
    features = [
        {"name": feature.name, "kind": feature.kind, "type": feature.dtype}
        for feature in ensemble.features
    ]
    result = {
        "estimator": type(model).__name__,
        "parameters": ensemble.metadata.get("resolved", ensemble.metadata["parameters"]),
        "n_trees": len(ensemble.trees),
        "classes": model.classes_.tolist() if hasattr(model, "classes_") else None,
        "labels": output_lists.get("labels"),
        "quantiles": output_lists.get("quantiles"),
        "features": features,
    }
    summary_lines = (f"{name}: {text}" for name, text in model._get_summary().items())
    text = "\n".join([repr(model), *summary_lines, "", _format_rows(features)])
    print_result(result, text, should_print_json)


def _describe_columns(schema: Any) -> list[dict[str, str]]:
    return [{"name": field.name, "type": str(field.type)} for field in schema]


@click.command()
@options.model_argument
@click.argument("data", nargs=-1)
@click.option("--target", metavar="COLUMN", multiple=True, help="Required with DATA.")
@click.option("--metric", metavar="NAME", help="The metric for permutation importance.")
@click.option("--rules", is_flag=True, help="Print a tree's rules.")
@click.option("--graphviz", is_flag=True, help="Print a tree as Graphviz source.")
@click.option("--tree", type=int, metavar="N", help="The index of the tree; 0 by default.")
@click.option(
    "--max-depth", type=click.IntRange(0), metavar="N", help="The maximum depth to print."
)
@options.metadata_options
@options.read_options
@options.execution_options
@options.json_option
def explain(
    model_path: str,
    data: tuple[str, ...],
    target: tuple[str, ...],
    rules: bool,
    graphviz: bool,
    tree: int | None,
    max_depth: int | None,
    metadata_columns: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    **arguments: Any,
) -> None:
    """Print the features' importances, or a tree.

    With DATA and --target, print permutation importances. For SHAP values, see predict --shap.
    """
    if rules + graphviz + bool(data) > 1 or bool(data) != bool(target):
        raise click.UsageError(
            "Pass at most one of --rules, --graphviz and DATA. Pass DATA with --target."
        )
    if not (rules or graphviz) and (tree, max_depth) != (None, None):
        raise click.UsageError("--tree and --max-depth require --rules or --graphviz.")
    if not data and (metadata_columns or any(arguments.values())):
        raise click.UsageError("Metric, column and read options require DATA and --target.")
    model = load_model(model_path, execution)
    if rules or graphviz:
        text = (model.rules if rules else model.to_graphviz)(tree or 0, max_depth=max_depth)
        return print_result({"rules" if rules else "graphviz": text}, text, should_print_json)
    table = model.importances()
    if data:
        y, arguments = options.unwrap_single_name(target), metadata_columns | arguments
        with execution.open_client() as client, show_progress("permuting", quiet=False):
            table = model.permutation_importances(list(data), y, client=client, **arguments)
    rows = table.to_pylist()
    return print_result({"importances": rows}, _format_rows(rows), should_print_json)


@click.command()
@options.model_argument
@options.data_argument
@click.option(
    "--out", metavar="FILE", required=True, help="The .csv, .csv.gz or .parquet file to write."
)
@options.keep_option
@options.base_margin_options
@click.option("--shap", is_flag=True, help="Write SHAP values instead of predictions.")
@click.option(
    "--parts", is_flag=True, help="Let the workers write --out as a directory of Parquet files."
)
@options.overwrite_option
@options.read_options
@options.execution_options
@options.json_option
@options.quiet_option
def predict(
    model_path: str,
    data: tuple[str, ...],
    out: str,
    shap: bool,
    metadata_columns: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
    **arguments: Any,
) -> None:
    """Write a prediction for each row, in the order of the rows."""
    model = load_model(model_path, execution)
    write_output = model.shap_values_to if shap else model.predict_to
    with execution.open_client(quiet) as client, show_progress("predicting", quiet):
        n_rows = write_output(list(data), out, client=client, **metadata_columns, **arguments)
    print_result(
        {"out": out, "n_rows": n_rows}, f"Wrote {n_rows:,} rows to {out}.", should_print_json
    )


@click.command()
@options.model_argument
@options.data_argument
@options.target_option
@click.option(
    "--metric", metavar="NAME", multiple=True, help="A metric name, such as roc_auc. Repeatable."
)
@click.option("--by", metavar="COLUMN", help="Report the metrics for each value of this column.")
@options.metadata_options
@options.read_options
@options.execution_options
@options.json_option
@options.quiet_option
def evaluate(
    model_path: str,
    data: tuple[str, ...],
    target: tuple[str, ...],
    metric: tuple[str, ...],
    by: str | None,
    metadata_columns: dict[str, Any],
    read_options: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
) -> None:
    """Compute metrics of a model on labeled rows."""
    model, y = load_model(model_path, execution), options.unwrap_single_name(target)
    arguments = metadata_columns | {"metrics": metric or None, "read_options": read_options}
    with execution.open_client(quiet) as client, show_progress("evaluating", quiet):
        report = model.evaluate(list(data), y, by=by, client=client, **arguments)
    result: dict[str, Any] = {"metrics": report.to_dict()}
    if matrix := report.confusion_matrix:
        result["confusion_matrix"] = {"labels": matrix.labels, "counts": matrix.counts.tolist()}
    if by is not None:
        result["segments"] = report.to_arrow().to_pylist()
    print_result(result, repr(report) if by is None else report.to_string(), should_print_json)


@click.command()
@options.model_argument
@options.data_argument
@click.option("--plot", metavar="FILE", help="Also write a plot, as .png, .svg or .pdf.")
@options.overwrite_option
@options.read_options
@options.execution_options
@options.json_option
@options.quiet_option
def drift(
    model_path: str,
    data: tuple[str, ...],
    plot: str | None,
    overwrite: bool,
    read_options: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
) -> None:
    """Compare each feature of DATA with its distribution in training."""
    if plot is not None:
        check_output_path(plot, overwrite, [model_path, *data], "--plot")
        plot_format = _prepare_plot(plot)
    model = load_model(model_path, execution)
    with execution.open_client(quiet) as client, show_progress("checking drift", quiet):
        report = model.check_drift(list(data), client=client, read_options=read_options)
    result = {"n_rows": report.n_rows, "features": report.to_arrow().to_pylist()}
    if plot is not None:
        _write_figure(report.plot().figure, plot, plot_format)
        result["plot"] = plot
    print_result(result, report.format(max_features=None), should_print_json)


def _prepare_plot(location: str) -> str:
    """Select a Matplotlib backend that needs no display, and return the format of `location`."""
    plot_format = location.lower().rpartition(".")[2]
    if plot_format not in _PLOT_FORMATS:
        raise click.UsageError("--plot must end with .png, .svg or .pdf.")
    try:
        import matplotlib
    except ImportError as error:
        raise ImportError("--plot requires Matplotlib: pip install 'dask-dtrees[plot]'.") from error
    matplotlib.use("agg")
    return plot_format


def _write_figure(figure: Any, location: str, plot_format: str) -> None:
    from dtrees_storage.atomic import write_atomically

    buffer = io.BytesIO()
    figure.savefig(buffer, format=plot_format, bbox_inches="tight")
    write_atomically(location, buffer.getvalue())


@click.command()
@options.model_argument
@click.option("--out", metavar="FILE", required=True, help="The file to write.")
@click.option(
    "--format",
    type=click.Choice(list(_EXPORT_FORMATS_BY_SUFFIX.values())),
    help="Inferred by default from the file extension: .json or .onnx.",
)
@options.overwrite_option
@options.json_option
def export(
    model_path: str, out: str, format: str | None, overwrite: bool, should_print_json: bool
) -> None:
    """Write a model for XGBoost or for ONNX runtimes."""
    format = format or _EXPORT_FORMATS_BY_SUFFIX.get(out.lower().rpartition(".")[2])
    if format is None:
        raise click.UsageError("--out must end with .json or .onnx unless --format is passed.")
    check_output_path(out, overwrite, [model_path])
    dtrees.load(model_path).export(out, format)
    print_result(
        {"out": out, "format": format}, f"Wrote the model as {format} to {out}.", should_print_json
    )


def _format_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format `rows` as aligned columns, with their keys as the header."""
    from dtrees.display.plots import format_table, truncate_label

    def format_field(value: Any) -> str:
        return (
            f"{value:.5g}" if isinstance(value, float) else truncate_label(value, _MAX_FIELD_LENGTH)
        )

    fields = [list(map(format_field, row)) for row in [rows[0], *(row.values() for row in rows)]]
    return format_table(fields, str.ljust)
