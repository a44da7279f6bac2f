"""Export an ensemble and load the file with XGBoost or ONNX Runtime."""

import json

import onnx
import pytest
import xgboost

from dtrees.export import export_model


def export_xgboost(ensemble, directory):
    export_model(ensemble, directory / "model.json", "xgboost")
    return directory / "model.json"


def load_xgboost(ensemble, directory):
    return xgboost.Booster({"nthread": 1}, model_file=export_xgboost(ensemble, directory))


def load_onnx(ensemble, directory):
    export_model(ensemble, directory / "model.onnx", "onnx")
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(directory / "model.onnx", options)


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
