"""The records of a job in Dask's event log."""

from distributed import Scheduler

from dtrees_cluster.comm import CommEndpoint

EVENT_TOPIC = "dtrees"


class DashboardReporter:
    """Records the start of each phase of a job, and the job's end, in Dask's event log."""

    def __init__(self, scheduler: Scheduler, endpoint: CommEndpoint, job_id: str) -> None:
        self._scheduler = scheduler
        self._endpoint = endpoint
        self._job_id = job_id
        self._logged_phases: set[str] = set()

    def record_phase(self, phase: str, n_workers: int) -> None:
        if phase not in self._logged_phases:
            self._logged_phases.add(phase)
            self._log_event(action="phase", phase=phase, workers=n_workers)

    def record_end(self, **statistics: int) -> None:
        self._log_event(action="end", **statistics)

    def _log_event(self, **fields: str | int) -> None:
        event = {"job": self._job_id, **fields}
        self._endpoint.call_soon(self._scheduler.log_event, EVENT_TOPIC, event)
