"""The `compile` command, which fills the kernel cache."""

import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click

import dtrees
import dtrees_storage
from dtrees.cli import interrupts, options

_NATIVE_CPU = "native"
_PORTABLE_CPUS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "generic")
_WORKLOADS = ("boosting", "trees", "files", "dask")


@click.command("compile")
@click.option(
    "--cpu",
    "cpus",
    type=click.Choice([_NATIVE_CPU, *_PORTABLE_CPUS]),
    multiple=True,
    help="The target CPU. By default, x86-64-v3 and v4 if this machine runs them. Repeatable.",
)
@click.option(
    "--only",
    "workloads",
    type=click.Choice(_WORKLOADS),
    multiple=True,
    help="Compile only the kernels of this workload. Repeatable.",
)
@options.quiet_option
def compile_kernels(cpus: Sequence[str], workloads: Sequence[str], quiet: bool) -> None:
    """Fill the kernel cache, such as in a container image. This takes several minutes."""
    from dtrees_storage.jit import get_cache_directories, get_cpu_features
    from dtrees_storage.kernel_cache import list_portable_cpus

    directory = get_cache_directories(Path(dtrees.__file__).parent)[-1]
    if directory.is_temporary or not directory.is_writable:
        raise PermissionError(
            "No permanent kernel cache is writable. Run this command as the user who installed "
            "dtrees, or set NUMBA_CACHE_DIR."
        )
    supported_cpus = list_portable_cpus(get_cpu_features())
    for cpu in cpus:
        if cpu not in (_NATIVE_CPU, *supported_cpus):
            raise click.UsageError(
                f"--cpu {cpu} requires a machine that runs its code. Choose from "
                f"{', '.join([_NATIVE_CPU, *supported_cpus])}."
            )
    for cpu in cpus or _select_default_cpus(supported_cpus):
        if cpu == _NATIVE_CPU:
            _compile_in_process(workloads or _WORKLOADS, quiet)
        else:
            _compile_in_subprocess(cpu, workloads, quiet)


def _select_default_cpus(supported_cpus: Sequence[str]) -> Sequence[str]:
    """Return the supported targets, except for x86-64-v2 if there is a faster one."""
    return [cpu for cpu in supported_cpus if cpu != "x86-64-v2"] or supported_cpus or [_NATIVE_CPU]


def _compile_in_subprocess(cpu: str, workloads: Sequence[str], quiet: bool) -> None:
    """Run the command again for `cpu`, because Numba reads its target when it is imported."""
    from dtrees_storage.kernel_cache import PORTABLE_CPU_FEATURES

    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": PORTABLE_CPU_FEATURES[cpu]}
    flags = [f"--cpu={_NATIVE_CPU}", *(f"--only={name}" for name in workloads)]
    command = [sys.executable, "-m", "dtrees.cli", "compile", *flags, *["--quiet"] * quiet]
    # Only this process reacts to Ctrl-C. It needs this module to remove the subprocess's scratch.
    importlib.import_module("dtrees_storage.temporary")
    process = interrupts.call_with_interrupts_blocked(
        lambda: subprocess.run(command, env=os.environ | target)
    )
    if exit_code := process.returncode:
        raise ChildProcessError(f"The compilation for {cpu} failed with exit code {exit_code}.")


def _compile_in_process(workloads: Sequence[str], quiet: bool) -> None:
    from dtrees.cli.workloads import run_workload
    from dtrees_storage.progress import format_count, show_progress

    initial_files = _list_kernel_files()
    for name in workloads:
        with show_progress(f"compiling for {name}", verbose=not quiet):
            run_workload(name)
    files = _list_kernel_files()
    click.echo(
        f"Compiled {format_count(len(files - initial_files), 'kernel')} for "
        f"{os.environ.get('NUMBA_CPU_NAME', 'this CPU')}."
        + (f" The cache is under {os.path.commonpath(files)}." if files else "")
    )


def _list_kernel_files() -> set[Path]:
    """Return the files in the writable cache directory of every package."""
    from dtrees_storage.jit import get_cache_directories

    return {
        path
        for package in (dtrees, dtrees_storage)
        for init_file in Path(package.__path__[0]).rglob("__init__.py")
        for path in get_cache_directories(init_file.parent)[-1].path.glob("*.nbc")
    }
