"""Decision trees, random forests and gradient boosting for data larger than memory.

Names are imported on first use, so that in-memory prediction never loads Dask or Zarr.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtrees.data.ingest import Dataset, ingest, open_dataset
    from dtrees.estimators.adaboost import AdaBoostClassifier, AdaBoostRegressor
    from dtrees.estimators.base import load
    from dtrees.estimators.boosting import (
        GradientBoostingClassifier,
        GradientBoostingRanker,
        GradientBoostingRegressor,
    )
    from dtrees.estimators.cross_validation import cross_validate
    from dtrees.estimators.forests import (
        BaggingClassifier,
        BaggingRegressor,
        ExtraTreesClassifier,
        ExtraTreesRegressor,
        RandomForestClassifier,
        RandomForestRegressor,
    )
    from dtrees.estimators.trees import DecisionTreeClassifier, DecisionTreeRegressor

__version__ = "0.2.0"
__all__ = [
    "AdaBoostClassifier",
    "AdaBoostRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "Dataset",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "cross_validate",
    "ingest",
    "load",
    "open_dataset",
]

_MODULES = {
    "Dataset": "data.ingest",
    "ingest": "data.ingest",
    "open_dataset": "data.ingest",
    "cross_validate": "estimators.cross_validation",
    "load": "estimators.base",
    "DecisionTreeClassifier": "estimators.trees",
    "DecisionTreeRegressor": "estimators.trees",
    "BaggingClassifier": "estimators.forests",
    "BaggingRegressor": "estimators.forests",
    "ExtraTreesClassifier": "estimators.forests",
    "ExtraTreesRegressor": "estimators.forests",
    "RandomForestClassifier": "estimators.forests",
    "RandomForestRegressor": "estimators.forests",
    "AdaBoostClassifier": "estimators.adaboost",
    "AdaBoostRegressor": "estimators.adaboost",
    "GradientBoostingClassifier": "estimators.boosting",
    "GradientBoostingRanker": "estimators.boosting",
    "GradientBoostingRegressor": "estimators.boosting",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dtrees' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"dtrees.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
