"""The estimator method that compares new rows with the training distributions."""

from dtrees.data.header import inherit_value_options, inspect_input
from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, InputData, is_stream_input
from dtrees.display.drift_report import DriftReport
from dtrees.estimators.base import ColumnLike, ReadOptionsLike, TreeEstimator, parse_read_options
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.inference.drift import compute_drift
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns


@complete_docstrings
class DriftMixin(TreeEstimator):
    """The method that detects changes in the distributions of the features."""

    def check_drift(
        self,
        X: InputData,
        *,
        sample_weight: ColumnLike = None,
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> DriftReport:
        """Compare each feature with its training distribution, one block of rows at a time.

        `sample_weight` defaults to the column that `fit` was given, if `X` contains it.

        Returns
        -------
        DriftReport
            Each feature's population stability index, and its fractions of missing values, unseen
            categories and values outside the training range.

        Raises
        ------
        ValueError
            If the model was saved without its training distributions.
        """
        model = self._model
        if model.distributions is None:
            raise ValueError(
                "The model has no training distributions: an earlier version of dtrees trained it, "
                "or they were removed. Fit it again to use check_drift."
            )
        schema = model.input_schema
        if sample_weight is None and schema.weight_column is not None:
            options = parse_read_options(read_options) or ReadOptions()
            opened, header = inspect_input(X, inherit_value_options(options, schema.read_options))
            X = opened if is_stream_input(X) else X  # A stream can be opened only once.
            if not header.is_matrix and find_columns([schema.weight_column], header.names):
                sample_weight = schema.weight_column
        unlabeled_input = FitInput(X, weight=sample_weight, base_margin=0, requires_target=False)
        with self._open_inputs([unlabeled_input], client, read_options, model) as runner:
            return compute_drift(runner, model.feature_list, model.distributions)
