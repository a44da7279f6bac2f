"""The client side of a boosting fit: its stages, progress, callbacks, checkpoint and ensemble."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dtrees.binning.table_indices import assign_table_indices
from dtrees.boosting.booster import (
    RoundResult,
)
from dtrees.boosting.checkpoint import BoostingCheckpoint
from dtrees.boosting.params import BoostingParams
from dtrees.boosting.trainer import BoostingDriver, Stage, StageReport, TrainingMetadata
from dtrees.data.blocks import Holdout
from dtrees.model.categories import reindex_branch_tables
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree
from dtrees.training.checkpoint import FitListener
from dtrees.training.data_statistics import FitStatistics
from dtrees.training.job import JobRunner
from dtrees.tree.nodes import TreeConverter
from dtrees_storage.progress import format_count


@dataclass(frozen=True)
class RoundProgress:
    """The argument that each of an estimator's `callbacks` receives after a round.

    A callback that returns True stops the fit.

    Attributes
    ----------
    round : int
        The 1-based number of the round. After a warm start, it includes the earlier rounds.
    metrics : dict of str to dict of str to float
        Metric values by evaluation set, then by metric name, such as
        ``{"validation_0": {"log_loss": 0.41}}``. Empty without an evaluation set.
    """

    round: int
    metrics: dict[str, dict[str, float]]


type Callback = Callable[[RoundProgress], object]


@dataclass(frozen=True)
class BoostingResult:
    ensemble: Ensemble
    metadata: TrainingMetadata
    #: The metrics of every round, including those after the best round.
    history: list[dict[str, dict[str, float]]]
    best_round: int | None
    #: Whether a callback stopped the fit.
    was_interrupted: bool


#: Yields the stages of a fit, receives the result of each, and returns the result of the fit.
type StagePlan[Result] = Generator[Stage, BoostingResult, Result]


@dataclass(frozen=True)
class BoostingSession:
    """Runs `BoostingDriver` from the client process, and builds the ensemble from its reports."""

    callbacks: Sequence[Callback]
    checkpoint: BoostingCheckpoint | None
    verbose: bool | int | None
    #: The model that a warm start continues.
    initial_ensemble: Ensemble | None
    #: The custom loss function, if any.
    user_function: Callable[..., Any] | None

    def fit[Result](
        self,
        job_runner: JobRunner,
        is_classifier: bool,
        holdout: Holdout | None,
        plan_stages: Callable[[FitStatistics], StagePlan[Result]],
    ) -> Result:
        """Train the stages that `plan_stages` yields, and return its result."""
        driver = BoostingDriver(is_classifier, holdout, self.checkpoint is not None)
        with contextlib.ExitStack() as progress_stack:
            listener = _PlanListener(self, plan_stages, len(job_runner.tables) - 1, progress_stack)
            job_runner.run(driver, listener, self.initial_ensemble, self.user_function)
        return listener.result


@dataclass
class _PlanListener[Result]:
    """Advances a `StagePlan`, and passes the reports within each stage to a `_StageListener`."""

    session: BoostingSession
    plan_stages: Callable[[FitStatistics], StagePlan[Result]]
    n_eval_sets: int
    #: Contains the progress bar of the statistics pass, and then that of the current stage.
    progress_stack: contextlib.ExitStack
    result: Result = field(init=False)
    _plan: StagePlan[Result] = field(init=False)
    _stage_listener: _StageListener = field(init=False)

    def __post_init__(self) -> None:
        self._track_progress(FitListener(), None)

    def __call__(self, message: Any) -> Any:
        if isinstance(message, FitStatistics):
            self._plan = self.plan_stages(message)
            return self._begin_stage(next(self._plan))
        if not isinstance(message, StageReport):
            return self._stage_listener(message)
        try:
            stage = self._plan.send(self._stage_listener.build_result(message.best_round))
        except StopIteration as stop:
            self.result = stop.value
            return None
        return self._begin_stage(stage)

    def _begin_stage(self, stage: Stage) -> Stage:
        params = replace(
            stage.params, n_eval_sets=self.n_eval_sets + stage.params.has_internal_holdout
        )
        callbacks = self.session.callbacks if stage.should_run_callbacks else ()
        self._stage_listener = _StageListener(replace(self.session, callbacks=callbacks), params)
        total_rounds = params.n_rounds if params.early_stopping_rounds is None else None
        self._track_progress(self._stage_listener, total_rounds)
        return replace(stage, params=params, should_run_callbacks=bool(callbacks))

    def _track_progress(self, listener: FitListener, total_rounds: int | None) -> None:
        verbose, checkpoint = self.session.verbose, self.session.checkpoint
        self.progress_stack.close()
        self.progress_stack.enter_context(
            listener.track_progress(total_rounds, "round", verbose, checkpoint)
        )


@dataclass
class _StageListener(FitListener):
    """Handles the driver's reports of one stage, in the client process."""

    session: BoostingSession
    params: BoostingParams
    metadata: TrainingMetadata = field(init=False)
    rounds: list[RoundResult] = field(default_factory=list)
    #: Whether a callback stopped the fit.
    was_interrupted: bool = False
    has_new_rounds: bool = False
    #: The error message to use if the regrown round differs from the checkpoint's last round. It is
    #: None unless that round is being regrown.
    mismatch_reason: str | None = None

    def build_result(self, best_round: int | None) -> BoostingResult:
        metadata, ensemble = self.metadata, self.session.initial_ensemble
        bin_mapper = assign_table_indices(
            metadata.bin_mapper, ensemble.features if ensemble else ()
        )
        converter, features = TreeConverter(bin_mapper), bin_mapper.features
        rounds = self.rounds[:best_round]
        trees = [tree for result in rounds for tree in _convert_trees(result, converter)]
        if ensemble is None:
            ensemble = Ensemble(features, trees, metadata.base_score, metadata.loss.link)
        else:
            previous_trees = reindex_branch_tables(ensemble.trees, ensemble.features, features)
            ensemble = replace(ensemble, features=features, trees=[*previous_trees, *trees])
        history = [result.metrics for result in self.rounds]
        return BoostingResult(ensemble, metadata, history, best_round, self.was_interrupted)

    def _handle_result(self, message: TrainingMetadata | RoundResult) -> Any:
        if isinstance(message, TrainingMetadata):
            return self._handle_metadata(message)
        if self.mismatch_reason:
            return self._verify_regrown_round(message)
        return self._handle_round(message)

    def _handle_metadata(self, metadata: TrainingMetadata) -> list[RoundResult]:
        self.metadata = metadata
        if (checkpoint := self.session.checkpoint) and metadata.fingerprint:
            parameters, layout = self.params.parameters_json, metadata.bin_mapper.layout
            self.rounds = checkpoint.begin_stage(parameters, metadata.fingerprint, layout)
            if any(result.update.n_outputs != len(metadata.base_score) for result in self.rounds):
                raise checkpoint.make_error("was created with different data")
        self.progress.set_phase("boosting")
        self.progress.advance(len(self.rounds))
        self.progress.reset_rate()
        if checkpoint and self.rounds:
            checkpoint.log_resume(format_count(len(self.rounds), "round"))
        self.mismatch_reason = self._get_mismatch_reason() if self.rounds else None
        return self.rounds[: -1 if self.mismatch_reason else None]

    def _get_mismatch_reason(self) -> str | None:
        """Return the error message for a possible mismatch that the fingerprints cannot detect.

        If the result is not None, the checkpoint's last round is regrown and compared with the
        stored round.
        """
        params = self.params
        if self.session.user_function:
            return "was created with a different loss function"
        if params.is_resuming_version_1 and (params.has_weights or params.n_base_margins):
            return "was created with different data in sample_weight or base_margin"
        return None

    def _verify_regrown_round(self, regrown: RoundResult) -> None:
        assert self.session.checkpoint is not None
        assert self.mismatch_reason is not None
        if not np.array_equal(_get_node_values(regrown), _get_node_values(self.rounds[-1])):
            raise self.session.checkpoint.make_error(self.mismatch_reason)
        self.mismatch_reason = None

    def _handle_round(self, result: RoundResult) -> bool:
        self.rounds.append(result)
        if self.session.checkpoint:
            self.session.checkpoint.add_round(result)
        last_metrics = [*result.metrics.values()][-1] if result.metrics else {}
        status = " ".join(f"{name}={value:.5g}" for name, value in last_metrics.items())
        self.progress.advance(postfix=status)
        if not self.has_new_rounds:  # The first round also loads or compiles kernels.
            self.has_new_rounds = True
            self.progress.reset_rate()
        progress = RoundProgress(self.params.first_round + len(self.rounds), result.metrics)
        replies = [callback(progress) for callback in self.session.callbacks]
        self.was_interrupted = any(reply is True or reply is np.True_ for reply in replies)
        return self.was_interrupted


def _get_node_values(result: RoundResult) -> np.ndarray:
    """Return the values of the nodes that were not pruned."""
    return result.update.node_values[:, result.tree_indices >= 0]


def _convert_trees(result: RoundResult, converter: TreeConverter) -> list[Tree]:
    """Return the round's trees, without the pruned nodes."""
    split_table, values = result.update.split_table, result.update.node_values.T
    node_order = result.tree_indices.argsort(kind="stable")
    # The pruned nodes sort first, because their tree index is -1.
    outputs = np.arange(split_table.level_ends[0] + 1)
    tree_starts = result.tree_indices.searchsorted(outputs, sorter=node_order).tolist()
    return [
        converter.extract_tree(
            split_table, node_order[start:stop], values, result.covers, result.gains, output
        )
        for output, (start, stop) in enumerate(pairwise(tree_starts))
    ]
