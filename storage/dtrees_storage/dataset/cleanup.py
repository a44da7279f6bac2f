"""Find and remove the files that a commit made obsolete, on every disk that has them."""

import functools
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from dtrees_storage.dataset.manifest import Manifest
from dtrees_storage.dataset.roots import LocalRoot, Root, get_shard_root
from dtrees_storage.dataset.workers import RootPath, Workers
from dtrees_storage.paging.bin_cache import discard_outdated_entries

_N_REMOVAL_THREADS = 16  # An object store takes one request for each file.


def list_obsolete_paths(
    old_manifest: Manifest, new_manifest: Manifest, roots: Sequence[Root]
) -> list[RootPath]:
    """Return the segments and blocks that only `old_manifest` lists."""
    segment_names = {segment.name for segment in new_manifest.segments}
    block_names = {record.name for _, record in new_manifest.blocks}
    paths: list[RootPath] = []
    for name, _, records in old_manifest.segments:
        if name in segment_names:
            paths += [
                (get_shard_root(record.shard, roots), record.name)
                for record in records
                if record.name not in block_names
            ]
        else:
            paths += [(root, name) for root in roots]
    return paths


def remove_paths(
    paths: Sequence[RootPath],
    workers: Workers | None,
    cache_key_prefix: str = "",
    locations: Collection[frozenset[str]] = (),
) -> list[str]:
    """Remove `paths` on the workers and then in this process, and describe each failure.

    The workers also discard the bin cache entries that predate `cache_key_prefix`. One worker in
    each of `locations` must respond, because no other process can access some of the files.
    """
    errors = []
    if workers and paths:
        local_paths = [path for path in paths if isinstance(path[0], LocalRoot)]
        try:
            responses = workers.broadcast(
                functools.partial(_remove_on_worker, local_paths, cache_key_prefix)
            )
        except Exception as error:  # The cluster itself may have failed.
            errors.append(f"The workers could not be reached: {error!r}")
        else:
            errors += [f"{worker}: {error}" for worker in responses for error in responses[worker]]
            errors += [
                f"The worker {min(location)} did not respond"
                for location in locations
                if location.isdisjoint(responses)
            ]
    return errors + _remove_in_process(paths)


def _remove_on_worker(paths: Sequence[RootPath], cache_key_prefix: str) -> list[str]:
    discard_outdated_entries(cache_key_prefix)
    return _remove_in_process(paths)


def _remove_in_process(paths: Sequence[RootPath]) -> list[str]:
    if len(paths) < _N_REMOVAL_THREADS:
        return list(filter(None, map(_try_remove_path, paths)))
    with ThreadPoolExecutor(_N_REMOVAL_THREADS, "dtrees-remove") as pool:
        return list(filter(None, pool.map(_try_remove_path, paths)))


def _try_remove_path(path: RootPath) -> str | None:
    root, name = path
    try:
        root.remove(name)
    except Exception as error:  # Some filesystems, such as FTP, do not raise OSError.
        return f"{root.get_location(name)}: {error}"
    return None
