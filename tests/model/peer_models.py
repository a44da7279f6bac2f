"""Convert fitted XGBoost trees, as an independent source of models and expected predictions."""

import json

import numpy as np

from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.tree import Tree


def from_xgboost(booster):
    """Convert a single-output booster with numeric features and a `base_score` of 0."""
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    features = [Feature(f"x{index}") for index in range(booster.num_features())]
    return Ensemble(features, [_convert_tree(tree) for tree in trees], [0.0])


def _convert_tree(tree):
    left_children = np.array(tree["left_children"])
    conditions = np.array(tree["split_conditions"], np.float32)
    is_leaf = left_children < 0
    return Tree(
        feature=np.where(is_leaf, -1, tree["split_indices"]),
        child=np.where(is_leaf, np.cumsum(is_leaf) - 1, left_children),
        threshold=np.nextafter(conditions, np.float32(-np.inf)),
        missing=1 - np.array(tree["default_left"]),
        branches=np.empty(0, np.uint8),
        values=conditions[is_leaf, np.newaxis],
        weight=np.array(tree["sum_hessian"]),
        gain=np.array(tree["loss_changes"]),
    )
