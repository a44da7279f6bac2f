"""`dtrees compile`. benchmarks/compile_coverage.py checks which kernels its workloads cover."""

import subprocess

import pytest

from dtrees.cli.main import main
from dtrees_storage import kernel_cache


def test_file_workload_runs(capsys, monkeypatch):
    monkeypatch.setattr("dtrees.cli.workloads._FILE_ROWS", 100)
    main(["compile", "--cpu", "native", "--only", "files", "--quiet"])
    assert capsys.readouterr().out.startswith("Compiled ")


@pytest.mark.parametrize(
    ("supported_cpus", "expected"),
    [(["x86-64-v4", "x86-64-v3", "x86-64-v2"], ["x86-64-v4", "x86-64-v3"]), (["generic"],) * 2],
)
def test_default_targets_are_portable(monkeypatch, supported_cpus, expected):
    targets = []

    def record_target(command, env):
        targets.append(env["NUMBA_CPU_NAME"])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(kernel_cache, "list_portable_cpus", lambda features: supported_cpus)
    monkeypatch.setattr(subprocess, "run", record_target)
    main(["compile"])
    assert targets == expected


def test_target_that_the_machine_cannot_run_is_rejected(monkeypatch, capsys):
    monkeypatch.setattr(kernel_cache, "list_portable_cpus", lambda features: ["x86-64-v2"])
    with pytest.raises(SystemExit):
        main(["compile", "--cpu", "x86-64-v4"])
    assert "Choose from native, x86-64-v2." in capsys.readouterr().err
