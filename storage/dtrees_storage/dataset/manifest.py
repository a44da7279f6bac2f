"""The manifest, which lists a dataset's columns and blocks, and the validation of JSON files.

Publishing a manifest commits a write. Every stored value is validated before it is used.
"""

import base64
import contextlib
import functools
import itertools
import json
import re
import secrets
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from dtrees_storage.hashing import digest_columns, digest_nulls, shift_digests
from dtrees_storage.sources.schema import MAX_COLUMNS

FORMAT = "dtrees-dataset"
VERSION = 2
MAX_DOCUMENT_BYTES = 10**9

MAX_BLOCK_ROWS = 131_072
# The maximum decoded size of a block. Ingest includes text bytes in this size, but manifest
# validation counts only the fixed-width values.
MAX_BLOCK_BYTES = 16 << 20
# The maximum size of a block's text. Only a single-row block can exceed MAX_BLOCK_BYTES.
MAX_TEXT_BYTES = 1 << 30
# The maximum number of row ids, live or deleted, that a window spans. This bounds its bitmap.
MAX_WINDOW_SPAN = 1 << 24
MAX_HISTORY_LENGTH = 256
CODES = "codes"  # The name of the array that stores the dictionary codes of text columns.

_NUMERIC_TYPES = ["bool", "float32", "float64"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]
_TEMPORAL_TYPES_32 = ["date32", "time32[s]", "time32[ms]"]
_TEMPORAL_TYPES_64 = ["time64[us]", "time64[ns]"] + [
    f"{name}[{unit}]" for name in ("timestamp", "duration") for unit in ("s", "ms", "us", "ns")
]
_ARRAY_NAME_BY_TYPE = (
    {name: name for name in _NUMERIC_TYPES}
    | dict.fromkeys(_TEMPORAL_TYPES_32, "int32")
    | dict.fromkeys(_TEMPORAL_TYPES_64, "int64")
    | {"string": CODES}
)
_TYPE_NAMES = {pa.type_for_alias(name): name for name in _ARRAY_NAME_BY_TYPE}
MAX_SHARDS = 4096
_MANIFEST_PATTERN = re.compile(r"manifest-([0-9]{6,12})\.json")
_SEGMENT_PATTERN = re.compile(r"segment-([0-9]{6,12})-[0-9a-f]{16}")
_BLOCK_PATTERN = re.compile(r"shard-[0-9]{4}-part-[0-9]{6,12}-[0-9]{4,12}")
_MAX_INDEX = 1 << 62


class CorruptDatasetError(OSError):
    """A file of a dataset is missing or corrupt."""

    def __init__(self, location: str, reason: str) -> None:
        super().__init__(
            f"{location} {reason}. Restore it from a copy, or ingest again with overwrite=True."
        )
        self._constructor_arguments = (location, reason)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), self._constructor_arguments


class ConcurrentWriteError(OSError):
    """Another writer has locked or changed the dataset. Nothing was written."""


def encode_json(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


def compute_digest(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def encode_document(content: dict[str, Any]) -> bytes:
    """Encode `content` with the format name, the version and a checksum of the other keys."""
    document = {**content, "format": FORMAT, "version": VERSION}
    return encode_json({**document, "checksum": compute_digest(encode_json(document))})


def decode_document(data: bytes, location: str) -> dict[str, Any]:
    """Parse the result of `encode_document`, and verify its format, checksum and version."""
    with wrap_parse_errors(location):
        document = json.loads(data)
        check_field(isinstance(document, dict) and document["format"] == FORMAT, "format")
        check_field(document.pop("checksum") == compute_digest(encode_json(document)), "checksum")
        version = parse_integer(document["version"], "version", 1, 1 << 31)
    if version > VERSION:
        raise ValueError(
            f"{location} has format version {version}, but this release of dtrees supports only "
            f"versions up to {VERSION}. Upgrade dtrees."
        )
    return document


@contextlib.contextmanager
def wrap_parse_errors(location: str) -> Iterator[None]:
    """Convert errors from invalid content to a CorruptDatasetError that names `location`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CorruptDatasetError(location, f"is corrupt ({error!r:.200})") from error


def check_field(condition: object, field_name: str) -> None:
    """Raise ValueError unless `condition` is true. `wrap_parse_errors` adds the file location."""
    if not condition:
        raise ValueError(f"invalid {field_name}")


def parse_integer(value: Any, field_name: str, minimum: int, maximum: int) -> int:
    check_field(type(value) is int and minimum <= value <= maximum, field_name)
    return value


def parse_string(value: Any, field_name: str) -> str:
    check_field(isinstance(value, str), field_name)
    return value


class ColumnLayout:
    """Maps each column to a row of a block array. Columns of the same dtype share an array."""

    def __init__(self, schema: pa.Schema) -> None:
        if not 1 <= len(schema) <= MAX_COLUMNS:
            raise ValueError(
                f"A dataset must have 1 to {MAX_COLUMNS:,} columns, not {len(schema):,}."
            )
        self.names: list[str] = schema.names
        self.types: list[pa.DataType] = schema.types
        self.schema = pa.schema(zip(self.names, self.types, strict=True))
        self.column_indices = {name: column for column, name in enumerate(self.names)}
        if len(self.column_indices) < len(self.names):
            name = Counter(self.names).most_common(1)[0][0]
            raise ValueError(f"There are several columns named {name!r}. Rename all but one.")
        self.arrays: dict[str, list[int]] = {}  # The column indices of each array, by array name.
        self.locations: list[tuple[str, int]] = []  # The array name and row of each column.
        for column, field in enumerate(schema):
            array_name = _ARRAY_NAME_BY_TYPE[_get_type_name(field)]
            columns = self.arrays.setdefault(array_name, [])
            self.locations.append((array_name, len(columns)))
            columns.append(column)

    def __reduce__(self) -> tuple[type, tuple[pa.Schema]]:
        return ColumnLayout, (self.schema,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnLayout) and self.schema == other.schema

    def __hash__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def row_bytes(self) -> int:
        """The size of one row's fixed-width values, with a dictionary code for each text column."""
        return sum(get_array_dtype(array_name).itemsize for array_name, _ in self.locations)

    @property
    def text_columns(self) -> list[int]:
        return self.arrays.get(CODES, [])

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"name": field.name, "type": _get_type_name(field), "array": array_name, "line": row}
            | ({"timezone": field.type.tz} if getattr(field.type, "tz", None) else {})
            for field, (array_name, row) in zip(self.schema, self.locations, strict=True)
        ]

    @classmethod
    def from_json(cls, columns: Sequence[dict[str, Any]]) -> ColumnLayout:
        check_field(len(columns) <= MAX_COLUMNS, "number of columns")
        fields = [(parse_string(column["name"], "name"), _parse_type(column)) for column in columns]
        layout = cls(pa.schema(fields))
        check_field(layout.to_json() == columns, "columns")
        return layout


def get_array_dtype(array_name: str) -> np.dtype:
    return np.dtype("int32" if array_name == CODES else array_name)


def _get_type_name(field: pa.Field) -> str:
    data_type = pa.timestamp(field.type.unit) if pa.types.is_timestamp(field.type) else field.type
    if data_type not in _TYPE_NAMES:
        raise ValueError(
            f"Column {field.name!r} has type {field.type}, which a dataset cannot store. "
            f"Exclude it with drop=[{field.name!r}]."
        )
    return _TYPE_NAMES[data_type]


def _parse_type(column: dict[str, Any]) -> pa.DataType:
    check_field(column["type"] in _ARRAY_NAME_BY_TYPE, "column type")
    data_type = pa.type_for_alias(column["type"])
    if pa.types.is_timestamp(data_type) and "timezone" in column:
        return pa.timestamp(data_type.unit, parse_string(column["timezone"], "timezone"))
    return data_type


class BlockRecord(NamedTuple):
    """The manifest entry of a block. Field names are stored JSON keys."""

    name: str
    shard: int
    part: int  # The index of the task that wrote the block, such as that of a source partition.
    # The stored row id to which the block's row offsets are added. The blocks with one `first_id`
    # are a window: their rows interleave. In a PartitionResult, it is relative to the partition.
    first_id: int
    n_rows: int
    checksum: str
    # The other fields are absent from format version 1.
    has_offsets: bool = False  # If false, the block's row ids are consecutive.
    bounds: str = ""  # The result of `encode_bounds`, or "" if it is unknown, like `text_bytes`.
    text_bytes: int = 0  # The total length of the strings in all rows.


class PartitionResult(NamedTuple):
    """The result of writing one partition. Equal for the same plan, partition index and rows."""

    partition_index: int
    blocks: tuple[BlockRecord, ...]
    digests: bytes  # The little-endian uint64 digest of each column.
    file_counts: tuple[int, ...]  # The number of files of each block.

    @property
    def n_rows(self) -> int:
        return sum(block.n_rows for block in self.blocks)


class Segment(NamedTuple):
    """The blocks of one write that have the same layout, in a directory `name` in each root."""

    name: str
    layout: ColumnLayout
    blocks: tuple[BlockRecord, ...]


@dataclass(frozen=True)
class Manifest:
    """The segments of a dataset, its sharding, and the digests of its columns.

    Field names are stored in pickles.
    """

    shard_key: str | None
    n_shards: int
    #: In commit order. Only the last may have no blocks, and its layout is the current one.
    segments: tuple[Segment, ...] = ()
    digests: tuple[int, ...] = ()  # The digest of each column, over all live rows.
    source_metadata_json: str = "{}"  # A JSON string, because a dict would be mutable.
    dataset_id: str = ""  # The name of the ingest's segment, which may no longer exist.
    n_deleted_rows: int = 0
    deleted_id_digest: int = 0  # The sum of the position weights of the deleted row ids.
    #: The `first_id` and the `encode_bitmap` of each window that has several blocks and gaps.
    bitmaps: tuple[tuple[int, str], ...] = ()
    #: The segment names of the latest commits, from which a writer learns whether it committed.
    history: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "dataset_id" not in state:  # Pickled with format version 1.
            self.__dict__.update(vars(self._upgrade_version_1()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def layout(self) -> ColumnLayout:
        return self.segments[-1].layout

    @property
    def n_rows(self) -> int:
        return sum(block.n_rows for segment in self.segments for block in segment.blocks)

    @property
    def next_id(self) -> int:
        """The stored id of the next row that is appended. Ids are never reused."""
        return self.n_rows + self.n_deleted_rows

    @functools.cached_property
    def blocks(self) -> Sequence[tuple[ColumnLayout, BlockRecord]]:
        """The stored layout and the record of each block, by ascending `first_id` and shard."""
        blocks = [(layout, record) for _, layout, records in self.segments for record in records]
        return sorted(blocks, key=lambda block: (block[1].first_id, block[1].shard))

    def add_segment(
        self, name: str, layout: ColumnLayout, results: Sequence[PartitionResult]
    ) -> Manifest:
        """Return a manifest with a new segment, whose rows are numbered in partition order.

        The columns of `layout` that the dataset lacks must be last. They are null in older rows.
        """
        results = sorted(results, key=lambda result: result.partition_index)
        if [result.partition_index for result in results] != list(range(len(results))):
            raise ValueError("results must contain exactly one result for each partition.")
        digests = np.zeros(len(layout.names), np.uint64)
        digests[: len(self.digests)] = self.digests
        next_id, blocks = self.next_id, []
        if self.segments and len(self.digests) < len(digests):
            digests[len(self.digests) :] = digest_null_column(
                digest_id_range(next_id) - self.deleted_id_digest
            )
        for result in results:
            digests += shift_digests(np.frombuffer(result.digests, "<u8"), next_id)
            blocks += [block._replace(first_id=block.first_id + next_id) for block in result.blocks]
            next_id += result.n_rows
        old_segments = (segment for segment in self.segments if segment.blocks)
        return replace(
            self,
            segments=(*old_segments, Segment(name, layout, tuple(blocks))),
            digests=tuple(digests.tolist()),
            dataset_id=self.dataset_id or name,
            history=(*self.history, name)[-MAX_HISTORY_LENGTH:],
        )

    def update_records(self, records: Mapping[str, BlockRecord | None]) -> Manifest:
        """Replace the records of the blocks with these names. None removes a block."""
        segments = []
        for segment in self.segments:
            blocks = tuple(
                filter(None, (records.get(block.name, block) for block in segment.blocks))
            )
            if blocks or segment is self.segments[-1]:
                segments.append(segment._replace(blocks=blocks))
        return replace(self, segments=tuple(segments))

    def add_blocks(self, blocks: Sequence[tuple[ColumnLayout, BlockRecord]]) -> Manifest:
        """Add blocks of existing rows, which are in the directory of the last segment."""
        *old_segments, (name, current_layout, current_records) = self.segments
        groups = {current_layout: list(current_records)}
        for layout, record in blocks:
            groups.setdefault(layout, []).append(record)
        new_segments = [Segment(name, layout, tuple(group)) for layout, group in groups.items()]
        return replace(self, segments=(*old_segments, *reversed(new_segments)))

    def update_bitmaps(self, bitmaps: Mapping[int, str | None]) -> Manifest:
        """Replace the bitmaps of the windows with these first ids. None removes a bitmap."""
        items = sorted({**dict(self.bitmaps), **bitmaps}.items())
        return replace(self, bitmaps=tuple((key, bitmap) for key, bitmap in items if bitmap))

    def subtract_rows(self, n_rows: int, digests: np.ndarray, id_digest: int) -> Manifest:
        """Account for deleted rows, given the uint64 digests of their columns and their ids."""
        return replace(
            self,
            digests=tuple((np.array(self.digests, np.uint64) - digests).tolist()),
            n_deleted_rows=self.n_deleted_rows + n_rows,
            deleted_id_digest=(self.deleted_id_digest + id_digest) % 2**64,
        )

    def to_json(self) -> dict[str, Any]:
        layouts: list[ColumnLayout] = []
        segments = []
        for name, layout, records in self.segments:
            if layout not in layouts:
                layouts.append(layout)
            blocks = [record._asdict() for record in records]
            segments.append({"name": name, "schema": layouts.index(layout), "blocks": blocks})
        source_metadata = json.loads(self.source_metadata_json)
        return {
            **({"source_metadata": source_metadata} if source_metadata else {}),
            "shard_key": self.shard_key,
            "n_shards": self.n_shards,
            "schemas": [layout.to_json() for layout in layouts],
            "digests": [f"{digest:016x}" for digest in self.digests],
            "segments": segments,
            "dataset_id": self.dataset_id,
            "next_id": self.next_id,
            "deleted_id_digest": f"{self.deleted_id_digest:016x}",
            "bitmaps": self.bitmaps,
            "history": self.history,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Manifest:
        layouts = [ColumnLayout.from_json(columns) for columns in document["schemas"]]
        n_shards = parse_integer(document["n_shards"], "number of shards", 1, MAX_SHARDS)
        segments = tuple(_parse_segment(item, layouts, n_shards) for item in document["segments"])
        names, shard_key = segments[-1].layout.names, document["shard_key"]
        is_prefix = (layout.names == names[: len(layout.names)] for layout in layouts)
        check_field(all(is_prefix), "column names")
        check_field(shard_key is None or shard_key in names, "shard key")
        digests = tuple(map(parse_digest, document["digests"]))
        check_field(len(digests) == len(names), "number of digests")
        metadata_json = encode_source_metadata(document.get("source_metadata", {}))
        manifest = cls(shard_key, n_shards, segments, digests, metadata_json)
        if document["version"] == 1:
            manifest = manifest._upgrade_version_1()
        else:
            n_rows = manifest.n_rows
            next_id = parse_integer(document["next_id"], "next row id", n_rows, _MAX_INDEX)
            manifest = replace(
                manifest,
                dataset_id=_parse_segment_name(document["dataset_id"]),
                n_deleted_rows=next_id - n_rows,
                deleted_id_digest=parse_digest(document["deleted_id_digest"]),
                bitmaps=tuple(
                    (parse_integer(first_id, "row id", 0, next_id), parse_string(bitmap, "bitmap"))
                    for first_id, bitmap in document["bitmaps"]
                ),
                history=tuple(map(_parse_segment_name, document["history"])),
            )
        _check_blocks(manifest)
        return manifest

    def _upgrade_version_1(self) -> Manifest:
        """Set the fields that format version 1 implies."""
        segments = tuple(
            segment._replace(
                blocks=tuple(
                    block._replace(has_offsets=self.n_shards > 1) for block in segment.blocks
                )
            )
            for segment in self.segments
        )
        names = tuple(segment.name for segment in segments)
        return replace(self, segments=segments, dataset_id=names[0], history=names)


def encode_bitmap(offsets: np.ndarray) -> str:
    """Compress a set of row offsets, each less than MAX_WINDOW_SPAN."""
    is_live = np.zeros(int(offsets.max(initial=0)) + 1, bool)
    is_live[offsets] = True
    return base64.b64encode(zlib.compress(np.packbits(is_live, bitorder="little"))).decode()


def decode_bitmap(bitmap: str) -> np.ndarray:
    """Return the ascending int64 offsets that were passed to `encode_bitmap`."""
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(bitmap), MAX_WINDOW_SPAN // 8)
    except (ValueError, zlib.error) as error:
        raise CorruptDatasetError("The manifest", "has an invalid bitmap") from error
    return np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little"))


def digest_id_range(n_ids: int) -> int:
    """Return the sum of the position weights of `range(n_ids)`, in O(log(n_ids)) steps."""
    one, total, n_summed = np.ones(1, np.uint64), np.zeros(1, np.uint64), 0
    for bit in f"{n_ids:b}":
        total, n_summed = total + shift_digests(total, n_summed), 2 * n_summed
        if bit == "1":
            total, n_summed = total + shift_digests(one, n_summed), n_summed + 1
    return int(total[0])


def digest_null_column(id_digest: int) -> np.uint64:
    """Return the digest of nulls, of any type, whose position weights sum to `id_digest`."""
    weights = np.array([id_digest % 2**64], np.uint64)
    value_digests = digest_columns(np.zeros((1, 1), np.uint64), weights)
    return (value_digests + digest_nulls(np.ones((1, 1), bool), weights))[0]


def parse_digest(value: Any) -> int:
    return parse_integer(int(value, 16), "digest", 0, 2**64 - 1)


def encode_source_metadata(source_metadata: Mapping[str, Any]) -> str:
    """Return canonical JSON. Raise TypeError or ValueError if JSON cannot represent a value."""
    if not isinstance(source_metadata, Mapping):
        raise TypeError(f"source_metadata must be a mapping, not {type(source_metadata).__name__}.")
    # The round trip converts keys to strings before they are sorted.
    return encode_json(json.loads(json.dumps(dict(source_metadata), allow_nan=False))).decode()


def format_manifest_name(generation: int) -> str:
    return f"manifest-{generation:06}.json"


def make_segment_name(generation: int) -> str:
    return f"segment-{generation:06}-{secrets.token_hex(8)}"


def format_block_name(segment: str, shard: int, partition_index: int, block_index: int) -> str:
    return f"{segment}/shard-{shard:04}-part-{partition_index:06}-{block_index:04}"


def parse_manifest_names(names: Sequence[str]) -> dict[str, int]:
    """Map each manifest among the file `names` to its generation."""
    return {name: int(match[1]) for name in names if (match := _MANIFEST_PATTERN.fullmatch(name))}


def parse_segment_names(names: Sequence[str]) -> dict[str, int]:
    """Map each segment among the file `names` to its generation."""
    return {name: int(match[1]) for name in names if (match := _SEGMENT_PATTERN.fullmatch(name))}


def _parse_segment_name(name: Any) -> str:
    check_field(_SEGMENT_PATTERN.fullmatch(name), "segment name")
    return name


def _parse_segment(segment: dict[str, Any], layouts: list[ColumnLayout], n_shards: int) -> Segment:
    layout = layouts[parse_integer(segment["schema"], "schema", 0, len(layouts) - 1)]
    max_rows = min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // layout.row_bytes)
    blocks = tuple(BlockRecord(**block) for block in segment["blocks"])
    for block in blocks:
        directory, _, name = parse_string(block.name, "block name").partition("/")
        check_field(directory == segment["name"] and _BLOCK_PATTERN.fullmatch(name), "block name")
        parse_integer(block.shard, "shard", 0, n_shards - 1)
        parse_integer(block.part, "part", 0, _MAX_INDEX)
        parse_integer(block.first_id, "row id", 0, _MAX_INDEX)
        parse_integer(block.n_rows, "number of rows", 1, max_rows)
        parse_string(block.checksum, "checksum")
        check_field(isinstance(block.has_offsets, bool), "has_offsets")
        parse_string(block.bounds, "bounds")
        parse_integer(block.text_bytes, "text size", 0, _MAX_INDEX)
    return Segment(_parse_segment_name(segment["name"]), layout, blocks)


def _check_blocks(manifest: Manifest) -> None:
    """Check that block names are unique, and that each window has room for its rows."""
    records = [record for _, record in manifest.blocks]
    check_field(len(records) == len({record.name for record in records}), "list of blocks")
    min_id = 0
    for first_id, group in itertools.groupby(records, lambda record: record.first_id):
        window = list(group)
        check_field(first_id >= min_id, "row id")
        check_field(len(window) == 1 or all(record.has_offsets for record in window), "window")
        min_id = first_id + sum(record.n_rows for record in window)
    check_field(min_id <= manifest.next_id, "row id")
