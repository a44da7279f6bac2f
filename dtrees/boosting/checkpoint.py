"""Boosting checkpoints, and the compatibility rules for format version 1.

A checkpoint is a zip archive that is rewritten atomically. See docs/model-format.md.
"""

import io
import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from dtrees.binning.bin_layout import BinLayout
from dtrees.boosting.booster import HUBER_QUANTILE, Booster, RoundResult
from dtrees.boosting.margins import MarginUpdate
from dtrees.training.checkpoint import CHECKPOINT_VERSION, ThrottledCheckpoint
from dtrees.training.data_statistics import DataStatistics
from dtrees.tree.partitioner import SPLIT, SplitTable
from dtrees_storage.atomic import read_file, write_atomically

_NODE_DTYPE = np.dtype(
    [
        *((name, "<i4") for name in (*(SPLIT.names or ()), "tree")),
        *((name, "<f8") for name in ("value", "weight", "gain")),
    ]
)
_CORRUPTION_ERRORS = zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError

#: (fingerprints, completed rounds). `fingerprints` has the keys "parameters" and "data".
type _Stage = tuple[dict[str, str], list[RoundResult]]

_VERSION_1_LOSS_DEFAULTS = {"quantile": 0.5, "tweedie_power": 1.5}
#: The parameters that version 1 lacks, and the values that are equivalent to their absence.
ADDED_PARAMETERS = {
    "split_sample_size": None,
    "max_categories": "auto",
    "multi_strategy": "one_output_per_tree",
    "min_samples_leaf": 1,
    "random_threshold_fraction": 0.0,
    "path_smoothing": 0.0,
}


class BoostingCheckpoint(ThrottledCheckpoint):
    """The completed rounds of a fit, from which a `fit` call with the same inputs resumes.

    A fit with an internal validation split has up to two stages: early stopping and the refit.
    Any other fit has one stage.
    """

    format_name = "dtrees-checkpoint"

    def __init__(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
    ) -> None:
        super().__init__(path, storage_options)
        #: A resumed fit keeps the format version, and the training rules, that it started with.
        self.version, self._stages = self._read_checkpoint()
        self._n_started_stages = 0

    def begin_stage(self, parameters: str, data: str, layout: BinLayout) -> list[RoundResult]:
        """Start the next stage and return its stored rounds.

        Raise ValueError if the stored stage has different `parameters` or `data` fingerprints.
        """
        self._n_started_stages += 1
        if len(self._stages) < self._n_started_stages:
            self._stages.append(({"parameters": parameters, "data": data}, []))
            self._write_checkpoint()  # Fail before training if the path is not writable.
            self._next_write_time = 0.0  # Write the first round without delay.
        fingerprints, rounds = self._stages[self._n_started_stages - 1]
        self._validate_fingerprints(fingerprints, parameters=parameters, data=data)
        if not all(result.update.split_table.is_valid_for(layout) for result in rounds):
            raise self.make_error("is corrupt")
        return list(rounds)

    def add_round(self, result: RoundResult) -> None:
        self._stages[self._n_started_stages - 1][1].append(result)
        self._mark_modified()

    def _write_checkpoint(self) -> None:
        buffer = io.BytesIO()
        rounds = [result for _, results in self._stages for result in results]
        stages = [
            {**fingerprints, "rounds": list(map(_make_round_header, results))}
            for fingerprints, results in self._stages
        ]
        with zipfile.ZipFile(buffer, "w") as archive:
            header = {"format": self.format_name, "version": self.version, "stages": stages}
            archive.writestr("header.json", json.dumps(header))
            archive.writestr("nodes", b"".join(map(_serialize_nodes, rounds)))
            branches = (result.update.split_table.branches.astype("<u2") for result in rounds)
            archive.writestr("branches", b"".join(array.tobytes() for array in branches))
            other_values = (result.update.node_values[1:].astype("<f8") for result in rounds)
            if value_bytes := b"".join(array.tobytes() for array in other_values):
                archive.writestr("values", value_bytes)
        write_atomically(self._path, buffer.getvalue(), self._storage_options)

    def _read_checkpoint(self) -> tuple[int, list[_Stage]]:
        try:
            content = io.BytesIO(read_file(self._path, self._storage_options))
        except FileNotFoundError:
            return CHECKPOINT_VERSION, []
        try:
            with zipfile.ZipFile(content) as archive:
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise ValueError("the archive has compressed members")
                header = json.loads(archive.read("header.json"))
                self._validate_format(header)
                return header["version"], _parse_stages(archive, header["stages"])
        except _CORRUPTION_ERRORS as error:
            raise self.make_error(f"is corrupt or is not a checkpoint ({error})") from error


def _make_round_header(result: RoundResult) -> dict[str, Any]:
    split_table, leaf_width = result.update.split_table, len(result.update.node_values)
    return {
        "waves": split_table.level_ends,  # The file format's name for `level_ends`.
        "n_branches": len(split_table.branches),
        "metrics": result.metrics,
        **({"leaf_width": leaf_width} if leaf_width > 1 else {}),
        **({"samples_next_round": True} if result.samples_next_round else {}),
    }


def _serialize_nodes(result: RoundResult) -> bytes:
    splits = result.update.split_table.splits
    columns = [splits[name] for name in splits.dtype.names or ()]
    columns += [result.tree_indices, result.update.node_values[0], result.covers, result.gains]
    return np.rec.fromarrays(columns, dtype=_NODE_DTYPE).tobytes()


def _parse_stages(archive: zipfile.ZipFile, stages: list[dict[str, Any]]) -> list[_Stage]:
    node_stream = io.BytesIO(archive.read("nodes"))
    branch_stream = io.BytesIO(archive.read("branches"))
    value_stream = io.BytesIO(archive.read("values") if "values" in archive.namelist() else b"")

    def read_round(round_header: dict[str, Any]) -> RoundResult:
        level_ends = tuple(round_header["waves"])
        node_bytes = node_stream.read(level_ends[-1] * _NODE_DTYPE.itemsize)
        branch_bytes = branch_stream.read(round_header["n_branches"] * 2)
        records = np.frombuffer(node_bytes, _NODE_DTYPE)
        splits = records[list(SPLIT.names or ())].astype(SPLIT)
        branches = np.frombuffer(branch_bytes, "<u2").astype(np.uint16)
        split_table = SplitTable(splits, branches, level_ends)
        shape = round_header.get("leaf_width", 1) - 1, len(records)
        other_values = np.frombuffer(value_stream.read(8 * shape[0] * shape[1]), "<f8")
        values = np.vstack([records["value"], other_values.reshape(shape)], dtype=np.float64)
        update = MarginUpdate(split_table, values)
        return RoundResult(
            update,
            records["tree"],
            records["weight"],
            records["gain"],
            round_header["metrics"],
            bool(round_header.get("samples_next_round")),
        )

    return [(stage, list(map(read_round, stage.pop("rounds")))) for stage in stages]


def fill_version_1_defaults(
    parameters: Mapping[str, Any], penalties: Mapping[str, float]
) -> dict[str, Any]:
    """Return `parameters` with each "auto" or None replaced by its version 1 constant, if any."""
    defaults = {**penalties, **_VERSION_1_LOSS_DEFAULTS, **ADDED_PARAMETERS}
    return {
        name: defaults[name] if name in defaults and value in ("auto", None) else value
        for name, value in parameters.items()
    }


def omit_added_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return `parameters` as a version 1 checkpoint stores them.

    An added parameter with another value than in `ADDED_PARAMETERS` is kept, so that it fails to
    match the checkpoint.
    """
    return {
        name: value
        for name, value in parameters.items()
        if name not in ADDED_PARAMETERS or value != ADDED_PARAMETERS[name]
    }


def choose_version_1_parameters(statistics: DataStatistics) -> dict[str, Any]:
    """Return the values of "auto" in a version 1 fit without `n_estimators`."""
    size_tier = sum(statistics.n_rows >= min_rows for min_rows in (3_000, 30_000, 300_000))
    learning_rate_factor = 3 if len(statistics.label_weights) > 2 else 1
    return {
        "learning_rate": (3, 4, 6, 10)[size_tier] * learning_rate_factor / 100,
        "max_depth": (5, 6, 7, 8)[size_tier],
        "subsample": 0.8 if statistics.n_rows >= 50 else 1.0,
        "colsample_bynode": 0.5 if statistics.n_rows >= 50 else 1.0,
    }


def has_default_loss_parameters(parameters: Mapping[str, Any]) -> bool:
    """Return whether `quantile` and `tweedie_power` have their version 1 default values."""
    return _VERSION_1_LOSS_DEFAULTS.items() <= parameters.items()


def compute_version_1_huber_delta(booster: Booster) -> float:
    """Return the largest of the targets' absolute residual quantiles, including zero residuals."""
    return float(booster.compute_residual_quantile(HUBER_QUANTILE, is_absolute=True).max()) or 1.0
