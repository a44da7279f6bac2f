"""Export to ONNX, as a graph with one TreeEnsembleRegressor node.

The inputs of "number" and "integer" features are float32. If the model needs more precision, they
are float64 for "number" features and int64 or uint64 for "integer" features. If there are no
categorical or integer-typed inputs, the features form one input matrix, "X". Otherwise there is one
named vector per feature. A model that was trained with `base_margin` has additional inputs for it.

The outputs are "prediction" and "margin", both of shape (n_rows, n_outputs).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.column_selection import parse_numeric_missing_values
from dtrees.export.conversion import (
    encode_metadata,
    find_category_splits,
    find_high_precision_features,
    index_category_variants,
    round_thresholds,
    simplify_ensemble,
)
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import INT64_MIN, Feature, get_physical_type, is_text
from dtrees.model.tree import LEAF, Tree
from dtrees_storage.sources.options import ReadOptions

_ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": 17, _ML_DOMAIN: 3}
_TEXT_OPSETS = {"": 20, _ML_DOMAIN: 3}  # The StringSplit operator requires opset 20.
_FLOAT, _INT64, _STRING, _DOUBLE, _UINT64 = 1, 7, 8, 11, 13  # TensorProto.DataType values
_MAX_PROTOBUF_BYTES = 2**31 - 1
#: A float64, and the indices of its tree, node and output, each as a tag and a two-byte varint.
_BYTES_PER_LEAF_VALUE = 8 + 3 * 3


def to_onnx(ensemble: Ensemble) -> bytes:
    try:
        from onnx import helper
    except ImportError as error:
        raise ImportError(
            "Exporting to ONNX requires the onnx package. Install dtrees with the onnx extra."
        ) from error
    _validate_file_size(ensemble)
    float_type = _DOUBLE if find_high_precision_features(ensemble) else _FLOAT
    ensemble = simplify_ensemble(ensemble)
    ensemble = round_thresholds(ensemble) if float_type == _FLOAT else ensemble
    graph = _GraphBuilder(helper, reserved_names=[feature.name for feature in ensemble.features])
    # `matrix` is float64, so the runtime sums the leaf values in float64, which limits cancellation
    # error.
    matrix = _add_inputs(graph, ensemble, float_type)
    tree_attributes = _encode_trees(ensemble, helper)
    float64_margin = graph.add_node(
        "TreeEnsembleRegressor", matrix, domain=_ML_DOMAIN, **tree_attributes
    )
    float64_margin = graph.add_node("Cast", float64_margin, to=_DOUBLE)
    if ensemble.input_schema.has_base_margin:
        float64_margin = graph.add_node("Add", float64_margin, _add_base_margin(graph, ensemble))
    margin = graph.add_node("Cast", float64_margin, name="margin", to=_FLOAT)
    prediction = _add_link(graph, float64_margin, ensemble)
    shape: list[str | int] = ["rows", ensemble.n_outputs]
    outputs = [helper.make_tensor_value_info(name, _FLOAT, shape) for name in (prediction, margin)]
    has_text_input = any(node.op_type == "StringSplit" for node in graph.nodes)
    opset_versions = _TEXT_OPSETS if has_text_input else _OPSETS
    opsets = [helper.make_opsetid(*opset) for opset in opset_versions.items()]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "dtrees", graph.inputs, outputs),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="dtrees",
    )
    helper.set_model_props(model, {"dtrees": encode_metadata(ensemble.metadata)})
    return model.SerializeToString()


def _validate_file_size(ensemble: Ensemble) -> None:
    value_count = sum(
        int(np.count_nonzero(tree.values, axis=1)[tree.child[tree.feature == LEAF]].sum())
        for tree in ensemble.trees
    )
    if value_count * _BYTES_PER_LEAF_VALUE > _MAX_PROTOBUF_BYTES:
        raise ValueError(
            f"Cannot export to ONNX: the model's {value_count:,} nonzero leaf values exceed the "
            "file size limit of 2 GiB. Export to XGBoost, or train with a smaller n_estimators or "
            "max_depth."
        )


class _GraphBuilder:
    """Collects the nodes and inputs of a graph. Each `add_*` method returns a tensor name."""

    def __init__(self, helper: ModuleType, reserved_names: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self._helper = helper
        self._reserved_names = {"", *reserved_names}

    def add_input(self, name: str, dtype: int, *trailing_shape: int) -> str:
        name = name or self.reserve_name(name)
        self._reserved_names.add(name)
        self.inputs.append(
            self._helper.make_tensor_value_info(name, dtype, ["rows", *trailing_shape])
        )
        return name

    def add_node(self, operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        output = self.reserve_name(name or f"{operator}_{len(self.nodes)}")
        self.nodes.append(self._helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_second_output(self, suffix: str) -> str:
        """Declare the second output of the last node, which its operator requires."""
        outputs = self.nodes[-1].output
        outputs.append(self.reserve_name(f"{outputs[0]}_{suffix}"))
        return outputs[1]

    def add_constant(self, values: np.ndarray) -> str:
        dtype = self._helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = self._helper.make_tensor("value", dtype, values.shape, values.ravel().tolist())
        return self.add_node("Constant", value=tensor)

    def reserve_name(self, name: str) -> str:
        """Append underscores to `name` until it is unique, then reserve and return it."""
        while name in self._reserved_names:
            name += "_"
        self._reserved_names.add(name)
        return name


def _add_inputs(graph: _GraphBuilder, ensemble: Ensemble, float_type: int) -> str:
    """Add the feature inputs, and return the name of the float64 (rows, features) matrix."""
    features = ensemble.features
    missing_sentinels = parse_numeric_missing_values(
        ReadOptions(**ensemble.input_schema.read_options)
    )
    dtype = np.float32 if float_type == _FLOAT else np.float64

    def mask_missing_values(values: str) -> str:
        """Replace each value that equals a number in the `missing_values` read option with NaN."""
        for missing_sentinel in missing_sentinels:
            is_missing = graph.add_node(
                "Equal", values, graph.add_constant(np.array(missing_sentinel, dtype))
            )
            nan = graph.add_constant(np.array(np.nan, dtype))
            values = graph.add_node("Where", is_missing, nan, values)
        return values

    if all(feature.kind == "number" for feature in features):
        matrix = mask_missing_values(graph.add_input("X", float_type, len(features)))
        return graph.add_node("Cast", matrix, to=_DOUBLE)
    vectors = []
    for index, feature in enumerate(features):
        if feature.kind == "category":
            vectors.append(_add_category_input(graph, feature))
        elif feature.kind == "integer":
            thresholds = ensemble.packed.integer_thresholds.get(index, np.zeros(1, np.int64))
            vectors.append(_add_integer_rank_input(graph, feature, thresholds))
        else:
            vectors.append(mask_missing_values(graph.add_input(feature.name, float_type)))
    return _stack_columns(graph, vectors)


def _stack_columns(graph: _GraphBuilder, vectors: Sequence[str]) -> str:
    columns = [
        graph.add_node("Flatten", graph.add_node("Cast", vector, to=_DOUBLE), axis=1)
        for vector in vectors
    ]
    return graph.add_node("Concat", *columns, axis=1)


def _add_integer_rank_input(graph: _GraphBuilder, feature: Feature, thresholds: np.ndarray) -> str:
    """Add an "integer" input, encoded as the count of `thresholds` below each value.

    The trees compare these ranks, because float64 cannot represent every int64. A missing value is
    passed as the smallest int64 (NumPy's NaT) or as the largest uint64.
    """
    dtype, missing_sentinel = _INT64, INT64_MIN
    if feature.dtype == "uint64":
        # The largest uint64 is -1 as an int64. The thresholds are stored with the sign bit flipped.
        dtype, missing_sentinel, thresholds = _UINT64, -1, (thresholds ^ INT64_MIN).view(np.uint64)
    values = graph.add_input(feature.name, dtype)
    column = graph.add_node("Flatten", values, axis=1)
    is_above = graph.add_node("Greater", column, graph.add_constant(thresholds))
    axis = graph.add_constant(np.array([1], np.int64))
    is_above_as_float = graph.add_node("Cast", is_above, to=_FLOAT)
    ranks = graph.add_node("ReduceSum", is_above_as_float, axis, keepdims=0)
    signed_values = graph.add_node("Cast", values, to=_INT64)
    is_missing = graph.add_node(
        "Equal", signed_values, graph.add_constant(np.array(missing_sentinel))
    )
    nan = graph.add_constant(np.array(np.nan, np.float32))
    return graph.add_node("Where", is_missing, nan, ranks)


def _add_category_input(graph: _GraphBuilder, feature: Feature) -> str:
    """Add an input that encodes categories as branch table indices, and other values as NaN."""
    categories = feature.categories.view(get_physical_type(feature.categories.type))
    # LabelEncoder requires at least one key. The placeholder has no effect, because no tree splits
    # on a feature without categories.
    if len(categories) == 0:
        categories = pa.array([""] if is_text(categories.type) else [0])
    indices = list(range(len(categories)))
    key_attributes: dict[str, Any]
    if is_text(categories.type):
        variants = {
            text.strip(" "): index for text, index in index_category_variants(categories).items()
        }
        dtype, key_attributes = _STRING, {"keys_strings": list(variants)}
        indices = list(variants.values())
    elif pa.types.is_floating(categories.type):
        floats = categories.to_numpy().astype(np.float32)
        if len(np.unique(floats)) < len(floats):
            raise ValueError(
                f"Cannot export column {feature.name!r} to ONNX: float32 would merge categories. "
                "Convert the column to text or integers and train again."
            )
        dtype, key_attributes = _FLOAT, {"keys_floats": floats.tolist()}
    else:
        integers = categories.cast(pa.int64(), safe=False)
        dtype, key_attributes = _INT64, {"keys_int64s": integers.to_pylist()}
    code_attributes: dict[str, Any] = {
        "values_floats": feature.find_table_indices(np.array(indices)).astype(float).tolist(),
        "default_float": np.nan,
    }
    values = graph.add_input(feature.name, dtype)
    values = _add_whitespace_trim(graph, values) if dtype == _STRING else values
    return graph.add_node(
        "LabelEncoder", values, domain=_ML_DOMAIN, **key_attributes, **code_attributes
    )


def _add_whitespace_trim(graph: _GraphBuilder, text: str) -> str:
    """Strip leading and trailing spaces from `text`.

    ONNX has no trim operator, but StringSplit with `maxsplit=0` has the same effect.
    """
    parts = graph.add_node("StringSplit", text, maxsplit=0)
    graph.add_second_output("counts")
    # If every string is blank, `parts` has no columns. Append `text` so that column 0 exists.
    padded = graph.add_node("Concat", parts, graph.add_node("Flatten", text, axis=1), axis=1)
    return graph.add_node("Gather", padded, graph.add_constant(np.array(0)), axis=1)


def _add_base_margin(graph: _GraphBuilder, ensemble: Ensemble) -> str:
    """Add the base margin inputs, and return the name of their float64 (rows, outputs) matrix.

    There is one input for each of `base_margin_columns`, or else one input named "base_margin".
    """
    columns = ensemble.input_schema.base_margin_columns
    trailing_shape = [ensemble.n_outputs] if ensemble.n_outputs > 1 and not columns else []
    names = [graph.reserve_name(name) for name in columns or ["base_margin"]]
    return _stack_columns(graph, [graph.add_input(name, _FLOAT, *trailing_shape) for name in names])


def _add_link(graph: _GraphBuilder, tensor: str, ensemble: Ensemble) -> str:
    """Apply the link in float64: a float32 sigmoid is inaccurate for small probabilities."""
    link = ensemble.link
    if link == "logistic":
        one = graph.add_node("Cast", graph.add_node("Constant", value_float=1.0), to=_DOUBLE)
        exponential = graph.add_node("Exp", graph.add_node("Neg", tensor))
        tensor = graph.add_node("Div", one, graph.add_node("Add", one, exponential))
    elif link == "sort":
        output_count = graph.add_constant(np.array([ensemble.n_outputs], np.int64))
        tensor = graph.add_node("TopK", tensor, output_count, axis=1, largest=0)
        graph.add_second_output("indices")
    elif link != "identity":
        tensor = graph.add_node({"exp": "Exp", "softmax": "Softmax"}[link], tensor)
    return graph.add_node("Cast", tensor, name="prediction", to=_FLOAT)


def _encode_trees(ensemble: Ensemble, helper: ModuleType) -> dict[str, Any]:
    """Return the attributes of the TreeEnsembleRegressor node."""
    attributes: dict[str, list[Any]] = defaultdict(list)
    trees = [_convert_thresholds_to_ranks(tree, ensemble) for tree in ensemble.trees]
    # `ensemble.base` is encoded as a single-leaf tree, because ONNX Runtime ignores `base_values`
    # for an output that none of a row's leaves contributes to.
    for index, tree in enumerate([Tree.from_leaf_values(ensemble.base.tolist()), *trees]):
        nodes, targets = _encode_nodes(tree, ensemble.features), _encode_targets(tree)
        for prefix, columns in (("nodes", nodes), ("target", targets)):
            columns["treeids"] = [index] * len(columns["nodeids"])
            for name, column in columns.items():
                attributes[f"{prefix}_{name}"] += column
    for name in ("nodes_values", "target_weights"):
        values = attributes.pop(name)
        attributes[f"{name}_as_tensor"] = helper.make_tensor(name, _DOUBLE, [len(values)], values)
    return {**attributes, "n_targets": ensemble.n_outputs}


def _convert_thresholds_to_ranks(tree: Tree, ensemble: Ensemble) -> Tree:
    """Replace each integer threshold by its rank, to match `_add_integer_rank_input`."""
    threshold = np.where(tree.feature == LEAF, 0.0, tree.threshold)
    for index, thresholds in ensemble.packed.integer_thresholds.items():
        is_feature_split = tree.feature == index
        threshold[is_feature_split] = np.searchsorted(
            thresholds, tree.integer_threshold[is_feature_split]
        )
    return replace(tree, threshold=threshold)


def _encode_nodes(tree: Tree, features: Sequence[Feature]) -> dict[str, list[Any]]:
    is_leaf = tree.feature == LEAF
    nodes = {
        "modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        "featureids": np.where(is_leaf, 0, tree.feature).tolist(),
        "values": tree.threshold.tolist(),
        "truenodeids": np.where(is_leaf, 0, tree.child).tolist(),
        "falsenodeids": np.where(is_leaf, 0, tree.child + 1).tolist(),
        "missing_value_tracks_true": ((tree.missing == 0) & ~is_leaf).astype(int).tolist(),
    }
    for node, branch_table in find_category_splits(tree, features).items():
        _add_equality_chain(nodes, tree, node, branch_table)
    return nodes | {"nodeids": list(range(len(nodes["modes"])))}


def _add_equality_chain(
    nodes: dict[str, list[Any]], tree: Tree, node_index: int, branch_table: np.ndarray
) -> None:
    """Replace the categorical split `node_index` in `nodes` with a chain of BRANCH_EQ nodes.

    The chain has one node for each table entry of the branch with fewer entries. A match at any
    node leads to the child of that branch, and the end of the chain leads to the other child.
    """
    tested_branch = int(2 * np.count_nonzero(branch_table) <= len(branch_table))
    # If the branch has no category, test the code `len(branch_table)`, which never matches.
    codes = np.flatnonzero(branch_table == tested_branch).tolist() or [len(branch_table)]
    first_new_node = len(nodes["modes"])
    new_nodes = range(first_new_node, first_new_node + len(codes) - 1)
    chain: dict[str, list[Any]] = {
        "modes": ["BRANCH_EQ"] * len(codes),
        "featureids": [int(tree.feature[node_index])] * len(codes),
        "values": [float(code) for code in codes],
        "truenodeids": [int(tree.child[node_index]) + tested_branch] * len(codes),
        "falsenodeids": [*new_nodes, int(tree.child[node_index]) + 1 - tested_branch],
        "missing_value_tracks_true": [int(tree.missing[node_index] == tested_branch)] * len(codes),
    }
    for name, (head, *tail) in chain.items():
        nodes[name][node_index] = head
        nodes[name] += tail


def _encode_targets(tree: Tree) -> dict[str, list[Any]]:
    """Return the `target_*` attributes: each leaf's first value, and its other nonzero values."""
    leaves = np.flatnonzero(tree.feature == LEAF)
    values = tree.values[tree.child[leaves]]
    row_indices, column_indices = np.nonzero((values != 0) | (np.arange(tree.width) == 0))
    return {
        "nodeids": leaves[row_indices].tolist(),
        "ids": (tree.output + column_indices).tolist(),
        "weights": values[row_indices, column_indices].tolist(),
    }
