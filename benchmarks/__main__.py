"""Benchmark dtrees and peer libraries, one process per measurement, and compare the results."""

import argparse
import functools
import json
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

from benchmarks import jobs, report
from benchmarks.cells import CELLS, MATRIX
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import get_cache_directory
from benchmarks.metrics import compute_error
from benchmarks.report import CellResults, Measurement


def main() -> int:
    arguments = _parse_arguments()
    is_resumed = arguments.json and arguments.json.exists()
    results: dict[str, CellResults] = json.loads(arguments.json.read_text()) if is_resumed else {}
    machine = f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"{machine}.\n{report.LEGEND}\n")
    with tempfile.TemporaryDirectory(prefix="dtrees-measurements-") as directory:
        for name in arguments.cells:
            if configs := _select_configs(name, arguments):
                results[name] = _run_cell(name, configs, arguments.repeats, directory)
                print(_format_cell(name, results[name]), flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=1))
    comparisons = _compare_cells(results)
    print(summary := report.format_comparisons(comparisons))
    if arguments.markdown:
        tables = [_format_cell(name, results[name]) for name in CELLS if name in results]
        arguments.markdown.write_text("\n".join([summary, *tables]))
    if arguments.chart:
        report.plot_speedups(comparisons, arguments.chart)
    _log(f"Generated datasets are cached in {get_cache_directory()}.")
    series = [repeats for cell_results in results.values() for repeats in cell_results.values()]
    has_failure = any("failure" in measurement for repeats in series for measurement in repeats)
    return int(not series or has_failure)


def _parse_arguments() -> argparse.Namespace:
    listing = [f"  {name + '*' * (name not in MATRIX):24}{CELLS[name].title}" for name in CELLS]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["cells (* runs only if listed in --cells):", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--cells", nargs="*", choices=CELLS, default=list(MATRIX), metavar="CELL")
    parser.add_argument("--variants", nargs="+", default=["*"], help="globs, such as dtrees 'xg*'")
    parser.add_argument("--repeats", type=int, default=1, help="measurements per variant")
    parser.add_argument("--scale", type=float, default=1, help="multiplier of the row counts")
    parser.add_argument("--tables", type=Path, help="directory of real tables; see accuracy.py")
    parser.add_argument("--json", type=Path, help="merge the measurements into this file")
    parser.add_argument("--markdown", type=Path, help="write the result tables to this file")
    parser.add_argument("--chart", type=Path, help="plot the speed-ups to this image file")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def _select_configs(cell_name: str, arguments: argparse.Namespace) -> dict[str, BenchmarkConfig]:
    """Return the config of each variant that matches `--variants` and can run here."""
    cell, configs = CELLS[cell_name], {}
    table_directory = arguments.tables and str(arguments.tables.resolve())
    for name, variant in cell.variants.items():
        if not any(fnmatch(name, pattern) for pattern in arguments.variants):
            continue
        if not variant.adapter_class.is_installed():
            _log(f"{cell_name}: skipping {name}, which is not installed")
        elif cell.config.table_name and not table_directory:
            _log(f"{cell_name}: skipping {name}, because the cell requires --tables")
        else:
            config = replace(cell.config, table_directory=table_directory, **variant.overrides)
            configs[name] = config.scale_rows(arguments.scale)
    return configs


def _run_cell(
    cell_name: str, configs: dict[str, BenchmarkConfig], n_repeats: int, directory: str
) -> CellResults:
    """Measure the variants round-robin, so that changes in machine load affect all equally."""
    results: CellResults = {name: [] for name in configs}
    for config in {repr(config): config for config in configs.values()}.values():
        jobs.cache_inputs(CELLS[cell_name].job, config.make_warmup_config())
        jobs.cache_inputs(CELLS[cell_name].job, config)
    for repeat in range(1, n_repeats + 1):
        for name, config in configs.items():
            cached_kernels = _list_cached_kernels()
            measurement = _run_in_subprocess(cell_name, name, config, directory)
            if _list_cached_kernels() - cached_kernels:
                _log(f"{cell_name}: {name} compiled kernels, so it is measured again")
                measurement = _run_in_subprocess(cell_name, name, config, directory)
            results[name].append(measurement)
            status = measurement.get("failure") or f"{measurement['seconds']:.3f} s"
            _log(f"{cell_name} {repeat}/{n_repeats}: {name} {status}")
    return results


def _run_in_subprocess(
    cell_name: str, variant_name: str, config: BenchmarkConfig, directory: str
) -> Measurement:
    cell = CELLS[cell_name]
    variant = cell.variants[variant_name]
    output = Path(directory) / "result.pickle"
    request = json.dumps([cell_name, variant_name, asdict(config), str(output)])
    environment = os.environ | {"NUMBA_CACHE_DIR": str(_get_kernel_directory())}
    if not cell.uses_dask:
        environment |= dict.fromkeys(
            ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(config.n_threads)
        )
    status = subprocess.call(
        [sys.executable, "-m", "benchmarks.measurement", request],
        cwd=Path(__file__).parents[1],
        env=environment | variant.environment,
        stdout=sys.stderr,
    )
    if status:
        return {"failure": f"failed with status {status}"}
    measurement = pickle.loads(output.read_bytes())
    if arrays := measurement.pop("targets_and_predictions", None):
        measurement["error"] = compute_error(config, *arrays)
    return measurement | {"version": _get_version(variant.adapter_class.module)}


def _get_kernel_directory() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or get_cache_directory() / "kernels").resolve()


def _list_cached_kernels() -> set[Path]:
    """List Numba's code files. Compiling in any process, Dask workers included, adds one."""
    return set(_get_kernel_directory().rglob("*.nbc"))


@functools.cache
def _get_version(module: str) -> str:
    return metadata.version(metadata.packages_distributions().get(module, ["dask-dtrees"])[0])


def _format_cell(name: str, results: CellResults) -> str:
    return report.format_results(f"{name}: {CELLS[name].title}", results)


def _compare_cells(results: dict[str, CellResults]) -> list[report.Comparison]:
    comparisons = []
    for cell_name, cell in MATRIX.items():
        if "dtrees" in (cell_results := results.get(cell_name, {})):
            peers = {
                name: measurements
                for name, measurements in cell_results.items()
                if cell.variants[name].adapter_class.is_peer
            }
            comparisons.append(report.compare_with_peers(cell.title, cell_results["dtrees"], peers))
    return [comparison for comparison in comparisons if comparison]


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
