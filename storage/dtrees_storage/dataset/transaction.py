"""Snapshots of a dataset, and the atomic transactions that create them.

A dataset is stored in one or more roots (directories or URLs). The first root contains the
manifests, and every root contains a marker file that refers to the first root.

A writer writes its blocks to a new segment directory, then commits by creating the manifest of the
next generation. Only one writer can create that manifest. File locks only reject a second writer
early. Commits and deletions are safe even if the locks do not work.

A segment that the latest manifest does not list is deleted once it can never be committed:

- by its own writer, unless a request to create its manifest may still be in flight;
- by a writer that found the segment in a directory listing and then committed, because the
  segment's writer started from the same or an older generation, so its commit must fail;
- by a starting writer, if the segment's generation is already committed or its writer has exited.

A deletion or a compaction also makes single blocks obsolete. Older manifests list those, so they
are removed last: a writer that finds one finishes the cleanup, even if it commits nothing.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from dtrees_storage.atomic import flush_to_disk
from dtrees_storage.dataset.cleanup import list_obsolete_paths, remove_paths
from dtrees_storage.dataset.manifest import (
    MAX_DOCUMENT_BYTES,
    MAX_HISTORY_LENGTH,
    ConcurrentWriteError,
    CorruptDatasetError,
    Manifest,
    check_field,
    compute_digest,
    decode_document,
    encode_document,
    encode_json,
    format_manifest_name,
    make_segment_name,
    parse_manifest_names,
    parse_segment_names,
    parse_string,
    wrap_parse_errors,
)
from dtrees_storage.dataset.roots import (
    MAX_ROOTS,
    LocalRoot,
    Root,
    is_trusted_reference,
    make_reference,
    resolve_reference,
)
from dtrees_storage.dataset.workers import RootPath, Workers
from dtrees_storage.dataset.zarr_codec import encode_group_metadata
from dtrees_storage.paging.bin_cache import discard_outdated_entries, format_key_prefix
from dtrees_storage.partial_files import PARTIAL_NAME_PATTERN
from dtrees_storage.temporary import acquire_lock, encode_owner, has_owner_exited

MARKER_FILE = "dtrees-root.json"  # A file in every root, with a reference to the first root.

_LOCK_FILE = ".dtrees.lock"
_OWNER_FILE = ".owner.json"  # Identifies the writer process of an uncommitted local segment.


@dataclass(frozen=True)
class Snapshot:
    """The state of a dataset that one manifest describes."""

    roots: tuple[Root, ...]
    manifest: Manifest
    generation: int = 0  # The number of committed writes.

    @property
    def cache_key_prefix(self) -> str:
        """The start of this snapshot's keys in the bin cache."""
        # A copy of a dataset has the same id, but its own deletions.
        name = encode_json([self.roots[0].location, self.manifest.dataset_id])
        return format_key_prefix(compute_digest(name), self.manifest.n_deleted_rows)

    def encode(self) -> bytes:
        references = [make_reference(self.roots[0], root) for root in self.roots]
        return encode_document({**self.manifest.to_json(), "roots": references})


def find_snapshot(roots: Sequence[Root]) -> Snapshot:
    """Open a dataset from one root, or from the current locations of all roots, in order."""
    if not roots[0].exists(MARKER_FILE):
        raise FileNotFoundError(
            f"{roots[0].location} is not a dataset: it has no {MARKER_FILE}. "
            "Create one with ingest()."
        )
    first_root = _require_trusted_root(roots[0], read_first_root(roots[0]))
    snapshot = read_snapshot(first_root)
    if snapshot is None:
        raise FileNotFoundError(
            f"{first_root.location} has no manifest-*.json: it was removed, or the ingest did not "
            "finish. Restore it, or ingest again."
        )
    if len(roots) > 1:
        return _relocate_snapshot(snapshot, roots)
    if roots[0] not in snapshot.roots:
        raise ValueError(
            f"{roots[0].location} is not a root of the dataset in {first_root.location}."
        )
    check_root_markers([_require_trusted_root(roots[0], root) for root in snapshot.roots])
    return snapshot


def read_snapshot(first_root: Root) -> Snapshot | None:
    """Read the latest manifest, if there is one, without accessing any other root."""
    while generation := find_latest_generation(first_root):
        try:
            return _read_generation(first_root, generation)
        except OSError:
            # If a newer generation was committed during the read, retry.
            if find_latest_generation(first_root) == generation:
                raise
    return None


def find_latest_generation(first_root: Root) -> int:
    return max(parse_manifest_names(first_root.list_names()).values(), default=0)


def check_root_markers(roots: Sequence[Root]) -> None:
    """Check that every root's marker refers to `roots[0]`. This detects a copied first root."""
    for root in roots:
        if not root.exists(MARKER_FILE) or read_first_root(root) != roots[0]:
            raise FileNotFoundError(
                f"{root.get_location(MARKER_FILE)} is missing or does not refer to "
                f"{roots[0].location}. If the roots were moved separately, open the dataset with "
                "the list of all of them."
            )


def verify_metadata(snapshot: Snapshot) -> None:
    """Verify the manifest, the marker of each root and the zarr.json of each segment."""
    if read_snapshot(snapshot.roots[0]) is None:
        name = format_manifest_name(snapshot.generation)
        raise snapshot.roots[0].make_corruption_error(name, "is missing")
    for root in snapshot.roots:
        read_first_root(root)
        for segment in snapshot.manifest.segments:
            name = f"{segment.name}/zarr.json"
            with wrap_parse_errors(root.get_location(name)):
                check_field(root.read(name) == encode_group_metadata({}), "group metadata")


def encode_marker(root: Root, first_root: Root) -> bytes:
    return encode_document({"first_root": make_reference(root, first_root)})


def read_first_root(root: Root) -> Root:
    """Return the first root of the dataset, according to the marker file in `root`."""
    marker = decode_document(root.read(MARKER_FILE), root.get_location(MARKER_FILE))
    with wrap_parse_errors(root.get_location(MARKER_FILE)):
        return resolve_reference(root, parse_string(marker["first_root"], "first root"))


def _read_generation(first_root: Root, generation: int) -> Snapshot:
    name = format_manifest_name(generation)
    document = decode_document(first_root.read(name), first_root.get_location(name))
    with wrap_parse_errors(first_root.get_location(name)):
        references = document["roots"]
        is_valid_list = isinstance(references, list) and len(references) <= MAX_ROOTS
        check_field(is_valid_list, "number of roots")
        references = [parse_string(reference, "root") for reference in references]
        roots = tuple(resolve_reference(first_root, reference) for reference in references)
        check_field(roots[0] == first_root and len(set(roots)) == len(roots), "roots")
        snapshot = Snapshot(roots, Manifest.from_json(document), generation)
    discard_outdated_entries(snapshot.cache_key_prefix)
    return snapshot


def _require_trusted_root(root: Root, other_root: Root) -> Root:
    if not is_trusted_reference(root, other_root):
        raise ValueError(
            f"The dataset in {root.location} has a root on another kind of storage or server, "
            f"{other_root.location}. To allow access, open it with the list of all its roots, "
            "in order."
        )
    return other_root


def _relocate_snapshot(snapshot: Snapshot, roots: Sequence[Root]) -> Snapshot:
    if roots[0] != snapshot.roots[0] or len(roots) != len(snapshot.roots):
        raise ValueError(
            f"Pass one root, or all {len(snapshot.roots)} roots in the order given to ingest()."
        )
    for root in roots:
        if not root.exists(MARKER_FILE):
            raise root.make_corruption_error(MARKER_FILE, "is missing")
    return Snapshot(tuple(roots), snapshot.manifest, snapshot.generation)


class Transaction:
    """A context manager for one write: an ingest, or a change to the dataset of `base`.

    On entry, it locks the roots and creates the segment directory `segment` in each root.
    `previous` is the latest snapshot at that time, or None. On exit, it deletes the superseded
    blocks and manifests, and its own segment if nothing was committed. `workers` also delete the
    files on their own disks.
    """

    def __init__(
        self,
        roots: Sequence[Root],
        *,
        overwrite: bool = False,
        base: Snapshot | None = None,
        workers: Workers | None = None,
    ) -> None:
        self._roots, self._overwrite, self._workers = tuple(roots), overwrite, workers
        self._first_root = roots[0]
        self._dataset_id = base.manifest.dataset_id if base else None
        self._listings: dict[Root, list[str]] = {}  # Each root's top-level names before commit.
        self._is_commit_in_flight = self._is_superseded = False
        self._encoded_snapshot: tuple[bytes, Snapshot] | None = None  # Set by `commit`.
        #: For each block that this write makes obsolete, the workers that can remove it.
        self.locations: set[frozenset[str]] = set()
        #: After the exit, the reasons why files of earlier snapshots may remain.
        self.cleanup_errors: list[str] = []

    @property
    def base(self) -> Snapshot:
        """The latest snapshot of the dataset to change, which may be newer than the argument."""
        if self.previous is None or self.previous.manifest.dataset_id != self._dataset_id:
            raise ConcurrentWriteError(
                f"The dataset in {self._first_root.location} was replaced after it was opened. "
                "Open it again."
            )
        return self.previous

    def __enter__(self) -> Transaction:
        with contextlib.ExitStack() as stack:
            # Check before locking too, so that no lock file is created in an unrelated directory.
            self._check_roots_available()
            for root in self._roots:
                _lock_root(root, stack)
            self._generation = find_latest_generation(self._first_root) + 1
            initial_segments = {root: _list_segments(root) for root in self._roots}
            self._check_roots_available()
            self.previous = self._read_latest_snapshot()
            self.segment = make_segment_name(self._generation)
            stack.callback(self._remove_unused_files)
            for root in self._roots:
                if not self._dataset_id:
                    self._claim_root(root, initial_segments[root])
                self._create_segment(root)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._exit_stack.close()
        # Another writer's commit may have removed a block that this write was reading.
        is_read_error = isinstance(error, OSError) and self._encoded_snapshot is None
        if is_read_error and self._is_superseded and not isinstance(error, ConcurrentWriteError):
            raise _make_conflict_error(self._first_root) from error

    def commit(self, manifest: Manifest) -> Snapshot:
        """Publish `manifest`. Raise ConcurrentWriteError if another writer committed first."""
        snapshot = Snapshot(self._roots, manifest, self._generation)
        data = snapshot.encode()
        if len(data) > MAX_DOCUMENT_BYTES:
            raise ValueError(
                f"The dataset has too many blocks: its manifest exceeds {MAX_DOCUMENT_BYTES:,} "
                "bytes. Decrease n_shards, increase memory_budget or call compact()."
            )
        self._encoded_snapshot = data, snapshot
        self._listings = self._list_owned_roots()
        self._validate_commit(manifest)
        # If `publish_file` raises on a remote root, the server may still complete the request.
        self._is_commit_in_flight = not isinstance(self._first_root, LocalRoot)
        with contextlib.suppress(FileExistsError):
            self._first_root.publish_file(format_manifest_name(self._generation), data)
        self._is_commit_in_flight = False
        # `publish_file` can succeed for an old generation whose manifest a newer commit deleted, so
        # check that the latest manifest lists this segment. This check also detects the conflict
        # that a suppressed FileExistsError may indicate.
        if not self._is_committed(latest_snapshot := self._read_snapshot()):
            if (
                latest_snapshot
                and latest_snapshot.generation - self._generation >= MAX_HISTORY_LENGTH
            ):
                raise OSError(
                    f"{MAX_HISTORY_LENGTH} other writes to {self._first_root.location} committed "
                    "during this commit, so its outcome is unknown. Check the rows before a retry."
                )
            raise _make_conflict_error(self._first_root)
        # Until the first manifest existed, the writer of another dataset could claim these roots.
        for root in self._roots if self._generation == 1 else ():
            if not self._owns_root(root):
                self._first_root.remove(format_manifest_name(self._generation))
                raise _make_conflict_error(root)
        return snapshot

    def _is_committed(self, latest_snapshot: Snapshot | None) -> bool:
        # A later deletion or compaction may already have removed this write's segment.
        history = latest_snapshot.manifest.history if latest_snapshot else ()
        return self.segment in {*history, *_get_segment_names(latest_snapshot)}

    def _list_owned_roots(self) -> dict[Root, list[str]]:
        """List the names in each current or previous root that this dataset still owns."""
        listings = {root: self._list_names_if_owned(root) for root in self._roots}
        for root in self.previous.roots if self.previous else ():
            if root not in self._roots and is_trusted_reference(self._first_root, root):
                # An unreadable root that this write no longer uses must not prevent the commit.
                with contextlib.suppress(OSError):
                    listings[root] = self._list_names_if_owned(root)
        return {root: names for root, names in listings.items() if names}

    def _list_names_if_owned(self, root: Root) -> list[str]:
        # List before checking the marker. Another dataset's writer replaces the marker before it
        # adds a segment, so if the marker is unchanged, `names` contains none of its segments.
        names = root.list_names()
        return names if self._owns_root(root) else []

    def _owns_root(self, root: Root) -> bool:
        return _find_owning_root(root) == self._first_root

    def _validate_commit(self, manifest: Manifest) -> None:
        """Check for conflicts and deleted segments, and remove this segment's owner files."""
        if find_latest_generation(self._first_root) != self._generation - 1:
            raise _make_conflict_error(self._first_root)
        segment_names = {segment.name for segment in manifest.segments}
        for root in self._roots:
            if root not in self._listings:
                raise _make_conflict_error(root)
            if deleted_names := segment_names - set(self._listings[root]):
                raise make_deleted_error(root.get_location(min(deleted_names)))
            # The segment's zarr.json is written before its blocks, so it is missing if the segment
            # was deleted and a later block write recreated the directory.
            if not root.exists(group_file := f"{self.segment}/zarr.json"):
                raise make_deleted_error(root.get_location(group_file))
            if isinstance(root, LocalRoot):
                root.remove(f"{self.segment}/{_OWNER_FILE}")

    def _check_roots_available(self) -> None:
        if self._dataset_id:
            check_root_markers(self._roots)
            return
        for root in self._roots:
            _check_no_foreign_files(root)
        if find_latest_generation(self._first_root) and not self._overwrite:
            raise FileExistsError(
                f"{self._first_root.location} already contains a dataset. "
                "Open it with open_dataset(), or pass overwrite=True to replace it."
            )
        for root in self._roots:
            self._check_ownership(root)

    def _check_ownership(self, root: Root) -> None:
        """Raise FileExistsError if `root` contains blocks that this write must not replace."""
        max_segment_generation = max(parse_segment_names(root.list_names()).values(), default=0)
        if not (max_segment_generation and root.exists(MARKER_FILE)):
            return
        owning_root = _find_owning_root(root)
        is_same_dataset = owning_root == self._first_root and self._first_root.exists(MARKER_FILE)
        if is_same_dataset and (
            max_segment_generation == 1 or find_latest_generation(self._first_root)
        ):
            return  # The blocks belong to an unfinished ingest or to the dataset being replaced.
        if owning_root is not None and _may_have_manifest(root, owning_root):
            raise FileExistsError(
                f"{root.location} belongs to the dataset whose first root is "
                f"{owning_root.location}. To replace that dataset, list its first root first; "
                "or delete it."
            )
        if not self._overwrite:
            raise FileExistsError(
                f"{root.location} contains blocks of a dataset whose manifest cannot be found. "
                "Pass overwrite=True to replace them."
            )

    def _read_snapshot(self) -> Snapshot | None:
        """Like `read_snapshot`, but do not parse the manifest if it is this write's."""
        if self._encoded_snapshot and find_latest_generation(self._first_root) == self._generation:
            data, snapshot = self._encoded_snapshot
            with contextlib.suppress(OSError):  # A newer commit may have removed the manifest.
                if self._first_root.read(format_manifest_name(self._generation)) == data:
                    discard_outdated_entries(snapshot.cache_key_prefix)
                    return snapshot
        return read_snapshot(self._first_root)

    def _read_latest_snapshot(self) -> Snapshot | None:
        try:
            return self._read_snapshot()
        except CorruptDatasetError:
            if self._overwrite:
                return None
            raise

    def _claim_root(self, root: Root, initial_segments: set[str]) -> None:
        """Point the marker of `root` at this dataset, or raise ConcurrentWriteError.

        `initial_segments` are the segments that `root` contained before the last call of
        `_check_roots_available`. Any other segment belongs to a concurrent writer.
        """
        marker = encode_marker(root, self._first_root)
        if not root.exists(MARKER_FILE):
            with contextlib.suppress(FileExistsError):
                root.publish_file(MARKER_FILE, marker)
            if not self._owns_root(root):
                raise _make_conflict_error(root)
        elif (owning_root := _find_owning_root(root)) != self._first_root:
            if _list_segments(root) - initial_segments:
                raise _make_conflict_error(root)
            root.write(MARKER_FILE, [marker], should_fsync=True)
            # A writer of the previous dataset may have passed `_validate_commit` before the marker
            # was replaced. If so, restore the marker.
            segments = _list_segments(root)
            has_new_segments = not segments <= initial_segments
            if (
                owning_root
                and segments
                and (has_new_segments or _may_have_manifest(root, owning_root))
            ):
                root.write(MARKER_FILE, [encode_marker(root, owning_root)], should_fsync=True)
                raise _make_conflict_error(root)

    def _create_segment(self, root: Root) -> None:
        self._remove_abandoned_segments(root)
        if isinstance(root, LocalRoot):
            root.write(f"{self.segment}/{_OWNER_FILE}", [encode_owner()])
        root.write(f"{self.segment}/zarr.json", [encode_group_metadata({})])
        root.flush([f"{self.segment}/zarr.json"])

    def _remove_abandoned_segments(self, root: Root) -> None:
        """Delete the segments of killed or superseded writers, to free space for this write."""
        if self.previous is None and self._generation > 1:  # The manifest is corrupt.
            return
        committed_segments, paths = _get_segment_names(self.previous), []
        for name, generation in parse_segment_names(self._list_names_if_owned(root)).items():
            if name in committed_segments:
                continue
            is_superseded = self.previous is not None and generation <= self.previous.generation
            # A writer removes its owner file before it commits. If the file still exists after
            # the writer has exited, the segment was never committed.
            if is_superseded or (
                isinstance(root, LocalRoot)
                and has_owner_exited(Path(root.get_location(name), _OWNER_FILE))
                and root.exists(f"{name}/{_OWNER_FILE}")
            ):
                paths.append((root, name))
        self._remove_uncommitted_paths(paths)

    def _remove_uncommitted_paths(self, paths: Sequence[RootPath]) -> None:
        """Only warn about a failure: the writer of such a path may still be adding files to it."""
        if errors := remove_paths(paths, self._workers):
            _log_cleanup_error(errors[0])

    def _remove_unused_files(self) -> None:
        """Delete the superseded files, and this write's segment if it was not committed."""
        try:
            latest_snapshot = self._read_latest_snapshot()
            if latest_snapshot and self._is_committed(latest_snapshot):
                self._remove_unlisted_segments(latest_snapshot)
            else:
                self._remove_own_segment(latest_snapshot)
            if latest_snapshot:
                self._remove_old_snapshots(latest_snapshot)
        except Exception as error:  # Some filesystems, such as FTP, do not raise OSError.
            self.cleanup_errors.append(str(error))
        if self.cleanup_errors:
            _log_cleanup_error(self.cleanup_errors[0])

    def _remove_own_segment(self, latest_snapshot: Snapshot | None) -> None:
        # `latest_snapshot` is also None for a corrupt manifest, which may be this write's commit.
        # In that case, only an older generation proves that the write was aborted.
        generation = (
            latest_snapshot.generation
            if latest_snapshot
            else find_latest_generation(self._first_root)
        )
        self._is_superseded = latest_snapshot is not None and generation >= self._generation
        if self._is_superseded or (generation < self._generation and not self._is_commit_in_flight):
            self._remove_uncommitted_paths([(root, self.segment) for root in self._roots])

    def _remove_unlisted_segments(self, latest_snapshot: Snapshot) -> None:
        """Remove what other writers left before this commit, and release unused roots."""
        kept_names = _get_segment_names(latest_snapshot)
        if self.previous and self.previous.roots == latest_snapshot.roots == self._roots:
            kept_names |= _get_segment_names(self.previous)  # See `_remove_old_snapshots`.
        self._remove_uncommitted_paths(
            [
                (root, name)
                for root, names in self._listings.items()
                for name in [
                    *parse_segment_names(names),
                    *filter(PARTIAL_NAME_PATTERN.fullmatch, names),
                ]
                if name not in kept_names
            ]
        )
        for root in self._listings:
            if root not in latest_snapshot.roots:
                self._release_root(root)

    def _remove_old_snapshots(self, latest_snapshot: Snapshot) -> None:
        """Remove the files that only older manifests list and, if that succeeds, the manifests."""
        generations = parse_manifest_names(self._first_root.list_names())
        old_names = [name for name in generations if generations[name] < latest_snapshot.generation]
        old_snapshots = {self.previous.generation: self.previous} if self.previous else {}
        for generation in set(map(generations.__getitem__, old_names)) - set(old_snapshots):
            # Another writer may have removed it, and an overwrite may replace a corrupt manifest.
            with contextlib.suppress(CorruptDatasetError):
                old_snapshots[generation] = _read_generation(self._first_root, generation)
        paths = {
            path: None
            for snapshot in old_snapshots.values()
            if snapshot.roots == latest_snapshot.roots == self._roots
            for path in list_obsolete_paths(
                snapshot.manifest, latest_snapshot.manifest, self._roots
            )
        }
        locations = self.locations if self._is_committed(latest_snapshot) else ()
        self.cleanup_errors += remove_paths(
            list(paths), self._workers, latest_snapshot.cache_key_prefix, locations
        )
        for name in () if self.cleanup_errors else old_names:
            self._first_root.remove(name)

    def _release_root(self, root: Root) -> None:
        """Remove the marker of a root that the dataset no longer uses.

        Keep or restore the marker if a later writer has created a segment in `root`.
        """
        if _list_segments(root) or not self._owns_root(root):
            return
        root.remove(MARKER_FILE)
        if _list_segments(root):
            root.publish_file(MARKER_FILE, encode_marker(root, self._first_root))
        else:
            root.remove(_LOCK_FILE)


def make_deleted_error(location: str) -> ConcurrentWriteError:
    return ConcurrentWriteError(
        f"Another writer or process deleted files of {location} before the commit. Nothing was "
        "written; retry the operation."
    )


def _log_cleanup_error(reason: str) -> None:
    logging.getLogger("dtrees").warning(
        "Unused files of a dataset were not removed (%s). The next write tries again.", reason
    )


def _make_conflict_error(root: Root) -> ConcurrentWriteError:
    return ConcurrentWriteError(
        f"Another writer changed {root.location} first. Nothing was written; retry the operation."
    )


def _find_owning_root(root: Root) -> Root | None:
    """Return the first root that the marker refers to, or None if it is missing or corrupt."""
    with contextlib.suppress(CorruptDatasetError):
        return read_first_root(root)
    return None


def _may_have_manifest(root: Root, owning_root: Root) -> bool:
    """Return whether `owning_root` has a manifest, or is untrusted and so cannot be checked."""
    return not is_trusted_reference(root, owning_root) or find_latest_generation(owning_root) > 0


def _list_segments(root: Root) -> set[str]:
    return set(parse_segment_names(root.list_names()))


def _check_no_foreign_files(root: Root) -> None:
    """Raise FileExistsError if `root` has no marker and contains a file unrelated to dtrees."""
    names = root.list_names()
    if MARKER_FILE not in names:
        allowed_names = (_LOCK_FILE, "lost+found", *parse_segment_names(names))
        for name in names:
            if name not in allowed_names and not PARTIAL_NAME_PATTERN.fullmatch(name):
                raise FileExistsError(
                    f"{root.location} contains {name!r} and is not a dataset, so it is never "
                    "overwritten. Choose a new or empty directory."
                )


def _lock_root(root: Root, stack: contextlib.ExitStack) -> None:
    if isinstance(root, LocalRoot):
        directory = Path(root.location)
        new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for path in new_directories:
            flush_to_disk(path.parent)
        try:
            stack.callback(acquire_lock(directory / _LOCK_FILE))
        except filelock.Timeout:
            raise ConcurrentWriteError(
                f"Another writer has locked {root.location}. Retry after that writer has finished."
            ) from None


def _get_segment_names(snapshot: Snapshot | None) -> set[str]:
    return {segment.name for segment in snapshot.manifest.segments} if snapshot else set()
