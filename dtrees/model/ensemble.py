"""The fitted ensemble, and the link functions from its margins to predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dtrees.model.bitvector_model import BitvectorEnsemble, build_bitvector_ensemble
from dtrees.model.bitvector_predictor import predict_dense, predict_sparse
from dtrees.model.distributions import FeatureDistributions
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature, InputSchema
from dtrees.model.predictor import PackedEnsemble, flatten_matrix, pack_ensemble, traverse_trees
from dtrees.model.row_encoder import FLOAT_DTYPES, RowEncoder, is_sparse_matrix
from dtrees.model.tree import Tree
from dtrees.numerics.elementary import exp, exp_array, sigmoid_array
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_storage.jit import kernel

type Link = Literal["identity", "logistic", "softmax", "exp", "normalize", "sort"]

# Building a `BitvectorEnsemble` takes about as long as it saves on this many rows.
_ROWS_BEFORE_BITVECTOR = 2048
# A smaller batch would rarely use a `BitvectorEnsemble`, so it does not count toward building one.
_MIN_COUNTED_BATCH_ROWS = 16
# Limits a chunk's rows times trees, because Ctrl-C takes effect only between chunks.
_MAX_CHUNK_TRAVERSALS = 2**21


def _apply_softmax(margins: np.ndarray) -> np.ndarray:
    probabilities = exp_array(margins - margins.max(axis=1, keepdims=True))
    _normalize_rows_in_place(probabilities)
    return probabilities


def _normalize_rows(margins: np.ndarray) -> np.ndarray:
    probabilities = np.array(margins, np.float64, order="C")
    _normalize_rows_in_place(probabilities)
    return probabilities


def _sort_rows(margins: np.ndarray) -> np.ndarray:
    # A stable sort orders 0.0 and -0.0 in the same way on every CPU.
    return np.sort(margins, axis=1, kind="stable")


@kernel
def _normalize_rows_in_place(values: np.ndarray) -> None:
    """Scale each row of `values`, of shape (n_rows, n_outputs), to sum to 1.

    A row that sums to 0 becomes uniform. The summation order is fixed, so the result is the same on
    every CPU.
    """
    n_rows, n_outputs = values.shape
    for row in range(n_rows):
        row_sum = 0.0
        for output in range(n_outputs):
            row_sum += values[row, output]
        for output in range(n_outputs):
            values[row, output] = (
                values[row, output] / row_sum if row_sum != 0.0 else 1.0 / n_outputs
            )


@kernel
def _compute_sigmoid_pairs(margins: np.ndarray, probabilities: np.ndarray) -> None:
    """Store `sigmoid(-margin)` and `sigmoid(margin)`, which share one `exp`, in each row."""
    for row in range(len(margins)):
        margin = margins[row]
        exp_negative_abs = exp(-abs(margin))
        denominator = 1.0 + exp_negative_abs
        probabilities[row, 0] = (1.0 if margin <= 0.0 else exp_negative_abs) / denominator
        probabilities[row, 1] = (1.0 if margin >= 0.0 else exp_negative_abs) / denominator


LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": np.asarray,
    "logistic": sigmoid_array,
    "softmax": _apply_softmax,
    "exp": exp_array,
    "normalize": _normalize_rows,
    "sort": _sort_rows,
}


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """Trees whose leaf values sum to margins, and a link function from margins to predictions.

    In all methods, `X` is an Arrow table, whose columns are matched by name, or a 2-D array or
    sparse matrix, whose columns are matched by position.

    Attributes
    ----------
    features : sequence of Feature
        The input columns, in training order.
    trees : tuple of Tree
        The trees, in the order in which they are summed.
    base : ndarray of shape (n_outputs,)
        The initial margins.
    link : {"identity", "logistic", "softmax", "exp", "normalize", "sort"}
        The function that converts margins to predictions.
    divisor : float
        The margins are the sum of `base` and the leaf values, divided by `divisor`.
    metadata : dict
        JSON-serializable estimator state; see docs/model-format.md.
    distributions : FeatureDistributions or None
        The training distribution of each feature, which does not affect the margins.
    """

    features: Sequence[Feature]
    trees: Sequence[Tree]
    base: np.ndarray
    link: Link = "identity"
    divisor: float = 1.0
    metadata: dict[str, Any] = field(default_factory=dict)
    distributions: FeatureDistributions | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", FeatureList.from_features(self.features))
        object.__setattr__(self, "trees", tuple(self.trees))
        object.__setattr__(self, "base", np.array(self.base, np.float64, ndmin=1))
        object.__setattr__(self, "divisor", float(self.divisor))

    def __repr__(self) -> str:
        sizes = f"{len(self.trees)} trees, {len(self.features)} features, {self.n_outputs} outputs"
        return f"<Ensemble of {sizes}, link {self.link}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields only, without the cached properties."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def n_features(self) -> int:
        return len(self.features)

    @cached_property
    def n_outputs(self) -> int:
        return len(self.base)

    @cached_property
    def has_only_number_features(self) -> bool:
        return bool(self.feature_list.compute_kind_mask("number").all())

    @cached_property
    def input_schema(self) -> InputSchema:
        return InputSchema.from_metadata(self.metadata)

    @property
    def feature_list(self) -> FeatureList:
        """`features`, with the type that `__post_init__` converts it to."""
        return FeatureList.from_features(self.features)

    @cached_property
    def packed(self) -> PackedEnsemble:
        return pack_ensemble(self.feature_list, self.trees)

    @cached_property
    def row_encoder(self) -> RowEncoder:
        return RowEncoder(self.feature_list, self.packed)

    @cached_property
    def single_row_shape(self) -> tuple[int, int] | None:
        """The shape of a one-row float array that needs no encoding, or None if any row does."""
        return (1, len(self.features)) if self.row_encoder.uses_only_numbers else None

    @cached_property
    def _max_traversed_rows(self) -> int:
        return 1 + _MAX_CHUNK_TRAVERSALS // max(1, len(self.trees))

    @cached_property
    def _bitvector_model(self) -> BitvectorEnsemble | None:
        table_sizes = self.feature_list.compute_table_sizes()[self.packed.used_features]
        return build_bitvector_ensemble(self.packed, table_sizes, is_sparse=False)

    @cached_property
    def _sparse_bitvector_model(self) -> BitvectorEnsemble | None:
        table_sizes = np.zeros(len(self.packed.used_features), np.int64)
        return build_bitvector_ensemble(self.packed, table_sizes, is_sparse=True)

    def take_first_trees(self, n_trees: int) -> Ensemble:
        """Return a copy with the first `n_trees` trees. `divisor` is not adjusted."""
        return replace(self, trees=self.trees[:n_trees])

    def predict_margins(
        self, X: Any, n_threads: int = 1, base_margin: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (n_rows, n_outputs) margins `(((base + tree 0) + tree 1) + ...) / divisor`.

        `base_margin`, of shape (n_rows, n_outputs) or (n_rows,), replaces `base`.
        """
        if (
            type(X) is np.ndarray
            and X.shape == self.single_row_shape
            and X.dtype in FLOAT_DTYPES
            and base_margin is None
        ):
            return self._predict_single_row(X)
        encoder = self.row_encoder
        X = encoder.align_columns(X)
        margins = np.empty((X.shape[0], len(self.base)))
        if base_margin is not None:
            base_margin = _reshape_base_margin(base_margin, len(margins))
        is_sparse = is_sparse_matrix(X) and encoder.uses_only_numbers
        bitvector_model = self._select_bitvector_model(len(margins), is_sparse)

        def predict_chunk(rows: slice, chunk: Any) -> None:
            chunk_margins = margins[rows]
            chunk_margins[:] = self.base if base_margin is None else base_margin[rows]
            if bitvector_model:
                predict_part = predict_sparse if is_sparse else predict_dense
                for part in bitvector_model.parts:
                    raise_if_cancelled()
                    predict_part(part, chunk, chunk_margins)
            else:
                self._traverse_trees(chunk, chunk_margins, should_return_leaves=False)
            if self.divisor != 1.0:
                chunk_margins /= self.divisor

        if bitvector_model and is_sparse:
            encoder.for_each_sparse_chunk(X, predict_chunk, n_threads)
        elif bitvector_model:
            encoder.for_each_chunk(X, predict_chunk, n_threads)
        else:
            encoder.for_each_chunk(X, predict_chunk, n_threads, max_rows=self._max_traversed_rows)
        return margins

    def _predict_single_row(self, X: np.ndarray) -> np.ndarray:
        """Return the margins of a float array of `single_row_shape`, with the fewest calls."""
        packed, margins = self.packed, self.base[np.newaxis].copy()
        row = X.ravel() if self.row_encoder.uses_all_features else X[0, packed.used_features]
        row.setflags(write=False)  # Selects the same compiled kernel as `flatten_matrix`.
        traverse_trees(
            packed.nodes, packed.trees, packed.values, packed.branches, row, 0, 1, margins, False
        )
        return margins if self.divisor == 1.0 else margins / self.divisor

    def _select_bitvector_model(self, n_rows: int, is_sparse: bool) -> BitvectorEnsemble | None:
        """Return the bitvector model for a batch of `n_rows`, or None to traverse the trees."""
        if n_rows < _MIN_COUNTED_BATCH_ROWS:
            return None
        n_counted_rows = vars(self)["_n_counted_rows"] = (
            vars(self).get("_n_counted_rows", 0) + n_rows
        )
        if n_counted_rows < _ROWS_BEFORE_BITVECTOR:
            return None
        model = self._sparse_bitvector_model if is_sparse else self._bitvector_model
        return model if model and n_rows >= model.min_rows else None

    def apply_link(self, margins: np.ndarray) -> np.ndarray:
        """Convert (n_rows, n_outputs) margins to predictions of the same shape."""
        return LINKS[self.link](margins)

    def compute_binary_probabilities(self, margins: np.ndarray) -> np.ndarray:
        """Convert the (n_rows, 1) margins of class 1 to (n_rows, 2) probabilities.

        The margin of class 0 is the negated margin of class 1.
        """
        if self.link != "logistic":
            return self.apply_link(margins * [-1.0, 1.0])
        probabilities = np.empty((len(margins), 2))
        _compute_sigmoid_pairs(margins.ravel(), probabilities)
        return probabilities

    def predict_leaves(self, X: Any, n_threads: int = 1) -> np.ndarray:
        """Return the node index of each row's leaf in each tree, as int32 (n_rows, n_trees)."""
        X = self.row_encoder.align_columns(X)
        leaves = np.empty((X.shape[0], len(self.trees)), np.int32)

        def find_leaves(rows: slice, matrix: np.ndarray) -> None:
            self._traverse_trees(matrix, leaves[rows], should_return_leaves=True)

        self.row_encoder.for_each_chunk(
            X, find_leaves, n_threads, max_rows=self._max_traversed_rows
        )
        return leaves

    def _traverse_trees(
        self, matrix: np.ndarray, out: np.ndarray, should_return_leaves: bool
    ) -> None:
        packed = self.packed
        model_arrays = packed.nodes, packed.trees, packed.values, packed.branches
        traverse_trees(*model_arrays, *flatten_matrix(matrix), out, should_return_leaves)


def _reshape_base_margin(base_margin: np.ndarray, n_rows: int) -> np.ndarray:
    if len(base_margin) != n_rows:
        raise ValueError(
            f"base_margin has {len(base_margin)} rows, but X has {n_rows} rows. "
            "Pass one base_margin row for each row of X."
        )
    return base_margin[:, np.newaxis] if base_margin.ndim == 1 else base_margin
