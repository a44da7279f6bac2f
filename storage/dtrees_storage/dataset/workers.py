"""Run the tasks of a write in processes that can read their blocks.

A local root may be a different disk on each worker. This package has no Dask dependency, so the
caller supplies the `Workers` of a cluster.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple, Protocol

from dtrees_storage.dataset.roots import LocalRoot, Root
from dtrees_storage.progress import Progress, show_task_progress, start_tasks

#: A root, and the path of a file or directory in it.
type RootPath = tuple[Root, str]


class Task(NamedTuple):
    """An idempotent, picklable call `function(*arguments)`. Only `arguments` may be large."""

    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    workers: frozenset[str] | None = None  # The addresses that may run the task; None for any.


class Workers(Protocol):
    """The processes that run the tasks of a write."""

    def run_tasks(self, phase: str, tasks: Sequence[Task]) -> list[Any]:
        """Return the results in the order of `tasks`. After an error, no task is running."""

    def broadcast[Result](self, function: Callable[[], Result]) -> dict[str, Result]:
        """Call `function` on every worker, and return the results of those that respond."""


class LocalWorkers(NamedTuple):
    """Runs tasks on threads of this process, which is the only worker."""

    n_threads: int = 1

    def run_tasks(self, phase: str, tasks: Sequence[Task]) -> list[Any]:
        with show_task_progress(phase):
            return run_on_threads(tasks, self.n_threads, start_tasks(len(tasks), "task"))

    def broadcast[Result](self, function: Callable[[], Result]) -> dict[str, Result]:
        return {"local": function()}


def run_on_threads(
    tasks: Sequence[Task], n_threads: int, progress: Progress | None = None
) -> list[Any]:
    """Return the results in the order of `tasks`. An error cancels the tasks not yet started."""
    with ThreadPoolExecutor(n_threads, "dtrees-dataset") as pool:
        try:
            futures = [pool.submit(task.function, *task.arguments) for task in tasks]
            for future in as_completed(futures):
                future.result()
                if progress:
                    progress.advance()
        finally:
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def locate_files(workers: Workers, paths: Sequence[RootPath]) -> list[frozenset[str] | None]:
    """Return the workers that have each file, or None for a remote file.

    Raise FileNotFoundError if no worker has a local file.
    """
    local_paths = {
        index: path for index, path in enumerate(paths) if isinstance(path[0], LocalRoot)
    }
    found = workers.broadcast(functools.partial(_find_files, local_paths)) if local_paths else {}
    locations: list[frozenset[str] | None] = [None] * len(paths)
    for index, (root, name) in local_paths.items():
        locations[index] = frozenset(worker for worker in found if index in found[worker])
        if not locations[index]:
            raise FileNotFoundError(
                f"Cannot read {root.get_location(name)}, so nothing was changed. If it is on the "
                "disk of a Dask worker, start that worker and pass client=. Otherwise restore it "
                "from a copy."
            )
    return locations


def intersect_locations(locations: Sequence[frozenset[str] | None]) -> frozenset[str] | None:
    """Return the workers that have all of some files, given their `locate_files`."""
    restrictions = [location for location in locations if location is not None]
    return frozenset.intersection(*restrictions) if restrictions else None


def _find_files(paths: dict[int, RootPath]) -> set[int]:
    return {index for index, (root, name) in paths.items() if root.exists(name)}
