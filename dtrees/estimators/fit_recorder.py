"""The observer of a fit's events, which writes the log and builds `fit_report_`."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from dtrees.data.blocks import BlockTable
from dtrees.display.fit_report import FitReport, WorkerReport, format_bytes
from dtrees_cluster.events import Event, log_event
from dtrees_cluster.statistics import (
    LOCAL_ADDRESS,
    ContextUsage,
    FirstStepFinished,
    JobStatistics,
    PagingStarted,
)
from dtrees_storage.progress import format_count

_logger = logging.getLogger("dtrees")

#: The report's name for each phase of `JobStatistics`, in the order of the report.
_PHASE_NAMES = {
    "reading": "reading",
    "startup": "startup",
    "sketch": "sketching",
    "bin": "binning",
    "round": "training",
    "tasks": "training",
    "evaluation": "evaluation",
    "driver": "driver",
}


class FitRecorder:
    """Observes the jobs of one fit, in the user's process."""

    def __init__(self, estimator_name: str) -> None:
        self._estimator_name = estimator_name
        self._start_time = time.perf_counter()
        self._reading_seconds = 0.0
        self._jobs: list[JobStatistics] = []
        self._paging_addresses: set[str] = set()

    def record_inputs(self, tables: Sequence[BlockTable]) -> None:
        """Record that the training set and the evaluation sets have been opened."""
        self._reading_seconds = time.perf_counter() - self._start_time
        if _logger.isEnabledFor(logging.INFO):
            blocks = tables[0].blocks
            _logger.info(
                "Fitting %s on up to %s of %s, in %s%s.",
                self._estimator_name,
                format_count(sum(block.max_rows for block in blocks), "row"),
                format_count(len(tables[0].schema), "feature"),
                format_count(len(blocks), "block"),
                f", with {format_count(len(tables) - 1, 'evaluation set')}" if tables[1:] else "",
            )

    def handle_event(self, event: Event) -> None:
        match event:
            case JobStatistics():
                self._jobs.append(event)
            case FirstStepFinished(usages) if not self._jobs:
                if usages and _logger.isEnabledFor(logging.INFO):
                    _log_resources(usages)
            case PagingStarted(address, budget) if address not in self._paging_addresses:
                self._paging_addresses.add(address)
                _logger.info(
                    "%s started paging to disk, because the rows exceed its memory budget of %s.",
                    "This process" if address == LOCAL_ADDRESS else f"Worker {address}",
                    format_bytes(budget),
                )
            case _:
                log_event(event)

    def build_report(self) -> FitReport:
        seconds = time.perf_counter() - self._start_time
        measured_seconds: Counter[str] = Counter()
        for phases in ({"reading": self._reading_seconds}, *(j.phase_seconds for j in self._jobs)):
            measured_seconds.update(phases)
        phase_seconds: dict[str, float] = {}
        for phase, name in _PHASE_NAMES.items():
            if phase in measured_seconds:
                phase_seconds[name] = phase_seconds.get(name, 0.0) + measured_seconds[phase]
        phase_seconds["other"] = max(seconds - sum(phase_seconds.values()), 0.0)
        addresses = sorted({address for job in self._jobs for address in job.workers})
        workers = {address: self._build_worker_report(address) for address in addresses}
        report = FitReport(seconds, phase_seconds, sum(job.n_steps for job in self._jobs), workers)
        _logger.info("Fitted %s in %.2f s.", self._estimator_name, seconds)
        return report

    def _build_worker_report(self, address: str) -> WorkerReport:
        totals = [job.workers[address] for job in self._jobs if address in job.workers]
        is_lost = any(address in job.lost_addresses for job in self._jobs)
        is_slow = any(address in job.slow_addresses for job in self._jobs)
        longest = max(totals, key=lambda total: total.compute_seconds)
        return WorkerReport(
            longest.usage.n_threads,
            longest.usage.memory_budget,
            sum(total.compute_seconds for total in totals),
            sum(total.wait_seconds for total in totals),
            sum(total.usage.bytes_paged_out for total in totals),
            sum(total.usage.bytes_paged_in for total in totals),
            sum(total.bytes_sent + total.task_result_bytes for total in totals),
            "lost" if is_lost else "slow" if is_slow else "ok",
        )


def _log_resources(usages: Sequence[ContextUsage]) -> None:
    def format_range(values: Iterable[str]) -> str:
        return " to ".join(dict.fromkeys(values))

    budgets = sorted(usage.memory_budget for usage in usages)
    _logger.info(
        "Using %s on %s, with a memory budget of %s%s.",
        format_count(sum(usage.n_threads for usage in usages), "thread"),
        format_count(len(usages), "worker"),
        format_range(map(format_bytes, (budgets[0], budgets[-1]))),
        " each" if usages[1:] else "",
    )
