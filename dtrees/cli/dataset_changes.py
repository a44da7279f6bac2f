"""The commands that change a dataset: `append`, `delete` and `compact`."""

from typing import Any

import click

import dtrees
from dtrees.cli import options
from dtrees.cli.options import print_result, show_progress

_roots_argument = click.argument("roots", metavar="ROOT...", nargs=-1, required=True)


@click.command()
@options.data_argument
@click.option(
    "--to",
    "roots",
    metavar="ROOT",
    multiple=True,
    required=True,
    help="Any one root of the dataset. Repeat if its roots are on different servers.",
)
@options.make_filter_option(
    "--replace", "replace", "Delete the stored rows that match, in the same commit."
)
@options.drop_option
@options.read_options
@options.execution_options
@options.json_option
@options.quiet_option
def append(
    data: tuple[str, ...],
    roots: tuple[str, ...],
    read_options: dict[str, Any],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
    **arguments: Any,
) -> None:
    """Add the rows of DATA to a dataset, atomically."""
    dataset = dtrees.open_dataset(list(roots))
    arguments |= execution.resource_parameters | read_options
    previous_manifest = dataset.snapshot.manifest
    with execution.open_client(quiet) as client, show_progress("appending", quiet):
        dataset.append(list(data), client=client, **arguments)
    _print_row_counts(previous_manifest, dataset.snapshot.manifest, should_print_json)


@click.command()
@_roots_argument
@options.make_filter_option("--where", "row_filter", "The rows to delete.", required=True)
@options.execution_options
@options.json_option
@options.quiet_option
def delete(
    roots: tuple[str, ...],
    row_filter: Any,
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
) -> None:
    """Delete the rows of a dataset that match --where, atomically.

    To count them first, run dtrees info ROOT with the same --where.
    """
    dataset = dtrees.open_dataset(list(roots))
    previous_manifest = dataset.snapshot.manifest
    with execution.open_client(quiet) as client, show_progress("deleting", quiet):
        dataset.delete(row_filter, client=client, **execution.resource_parameters)
    _print_row_counts(previous_manifest, dataset.snapshot.manifest, should_print_json)


@click.command()
@_roots_argument
@options.execution_options
@options.json_option
@options.quiet_option
def compact(
    roots: tuple[str, ...],
    execution: options.ExecutionOptions,
    should_print_json: bool,
    quiet: bool,
) -> None:
    """Merge the small blocks of a dataset. Its rows do not change."""
    dataset = dtrees.open_dataset(list(roots))
    n_blocks_before = len(dataset.blocks)
    with execution.open_client(quiet) as client, show_progress("compacting", quiet):
        dataset.compact(client=client, **execution.resource_parameters)
    n_blocks, n_rows = len(dataset.blocks), dataset.n_rows
    print_result(
        {"n_blocks_before": n_blocks_before, "n_blocks": n_blocks, "n_rows": n_rows},
        f"Blocks: {n_blocks_before:,} before, {n_blocks:,} now. Rows: {n_rows:,}.",
        should_print_json,
    )


def _print_row_counts(previous: Any, current: Any, should_print_json: bool) -> None:
    """Print the rows added and deleted between the manifests `previous` and `current`."""
    n_added = current.next_id - previous.next_id
    n_deleted = previous.n_rows + n_added - current.n_rows
    print_result(
        {"n_added": n_added, "n_deleted": n_deleted, "n_rows": current.n_rows},
        f"Rows: {n_added:,} added, {n_deleted:,} deleted, {current.n_rows:,} now stored.",
        should_print_json,
    )
