"""Write an ensemble in the model formats of other libraries."""

import os
from collections.abc import Mapping
from typing import Any

from dtrees.export.onnx import to_onnx
from dtrees.export.xgboost import to_xgboost
from dtrees.model.ensemble import Ensemble
from dtrees_storage.atomic import write_atomically

FORMATS = {"xgboost": to_xgboost, "onnx": to_onnx}


def export_model(
    ensemble: Ensemble,
    path: str | os.PathLike[str],
    format: str,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write `ensemble` to `path` in `format`.

    Raise ValueError if the format cannot reproduce the ensemble's predictions.
    """
    if format not in FORMATS:
        raise ValueError(f"The export format must be one of {list(FORMATS)}, not {format!r}.")
    write_atomically(path, FORMATS[format](ensemble), storage_options)
