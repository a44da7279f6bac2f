"""The location of each column's bin in a binned row and in a histogram.

A binned row is a record of 1-byte and 2-byte fields, and costs one histogram update per field.
Columns with few bins are bundled into one byte as the digits of a mixed-radix code. The split
search marginalizes the bundle's joint histogram:

    columns      price (256 bins)   hour (20)   month (12)   shop (900)      coupon (mostly 0)
    fields     | price            | hour + 20 * month      | shop, 2 bytes | none: stored as CSR
    histogram  0                  256                      512             1412

A sparse column has no field. Each row stores the histogram indices of its non-default sparse bins.
The histogram value of a default bin is the node's total minus the sum of the column's other bins.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtrees_storage.jit import inline_or_interpret

BYTE_CODES = 256
RECORD_PADDING = 16
BIN_LOCATION = np.dtype(
    [
        ("start", np.uint32),  # The histogram index of code 0.
        ("n_codes", np.uint32),  # The field's code count. bin = code // divisor % radix.
        ("divisor", np.uint32),
        ("radix", np.uint32),  # The column's bin count, including the missing bin.
        ("n_bins", np.uint32),  # The bin count, excluding the missing bin.
        ("byte", np.uint32),  # The field's offset in the record.
        ("width", np.uint32),  # The field's size in bytes; 0 for a sparse column.
        ("default", np.uint32),  # The bin that sparse storage omits.
        ("is_ordered", np.uint32),
    ]
)

# The histogram cost of sparse storage per stored value and per row, relative to the cost of one
# update of a byte field.
_SPARSE_VALUE_COST = 2.5
_SPARSE_ROW_COST = 14


class BinInfo(NamedTuple):
    """The properties of a column that determine its layout."""

    n_bins: int
    has_missing: bool
    is_ordered: bool = True
    #: The bin that sparse storage omits, and the fraction of rows in the other bins.
    default: int = 0
    density: float = 1.0
    #: If positive, the column has paired bins, and this factor scales the gain penalty of its
    #: splits: see `dtrees.tree.paired_bins`.
    penalty_factor: float = 0.0

    @property
    def radix(self) -> int:
        return self.n_bins + self.has_missing


#: The fields of `BinInfo`.
BIN_INFO = np.dtype(
    [
        ("n_bins", np.int32),
        ("has_missing", np.bool_),
        ("is_ordered", np.bool_),
        ("default", np.int32),
        ("density", np.float64),
        ("penalty_factor", np.float64),
    ]
)


class BinLayout(NamedTuple):
    #: One BIN_LOCATION record per column.
    columns: np.ndarray
    #: There is at least 1 byte field, so that a histogram's first 256 bins sum to the node's total.
    n_byte_fields: int
    #: The first histogram index of each 2-byte field. These fields are last in the record.
    wide_starts: np.ndarray
    record_bytes: int
    n_histogram_bins: int
    has_sparse: bool
    #: (n_columns,) float64. It is not in `columns`, whose bytes are in checkpoint fingerprints.
    penalty_factors: np.ndarray


class BinnedRows(NamedTuple):
    """Views of the single buffer that stores a tile's bins."""

    #: Contiguous records, padded so that `RECORD_PADDING` bytes can be loaded from any field on.
    records: np.ndarray
    #: CSR storage of the histogram indices of non-default sparse bins, ascending within a row.
    sparse_indptr: np.ndarray
    sparse_bins: np.ndarray

    @classmethod
    def count_bytes(cls, layout: BinLayout, n_rows: int, n_sparse_bins: int) -> int:
        return _compute_buffer_offsets(layout, n_rows)[1] + 4 * n_sparse_bins

    @classmethod
    def allocate(cls, layout: BinLayout, n_rows: int, n_sparse_bins: int = 0) -> np.ndarray:
        buffer = np.empty(cls.count_bytes(layout, n_rows, n_sparse_bins), np.uint8)
        buffer.fill(0)  # Unlike `np.zeros`, this releases the GIL.
        return buffer

    @classmethod
    def view(cls, buffer: np.ndarray, layout: BinLayout, n_rows: int) -> BinnedRows:
        return view_binned_rows(buffer, layout, n_rows)


@inline_or_interpret
def view_binned_rows(buffer: np.ndarray, layout: BinLayout, n_rows: int) -> BinnedRows:
    """Implement `BinnedRows.view`, which a kernel cannot call."""
    indptr_offset, bins_offset = _compute_buffer_offsets(layout, n_rows)
    indptr = buffer[indptr_offset:bins_offset].view(np.uint32)
    return BinnedRows(buffer[:indptr_offset], indptr, buffer[bins_offset:].view(np.uint32))


def compute_bin_layout(bin_infos: Sequence[BinInfo] | np.ndarray) -> BinLayout:
    """Compute the layout from a list of BinInfo or an array of BIN_INFO records."""
    infos = np.asarray(bin_infos, BIN_INFO)
    locations = np.zeros(len(infos), BIN_LOCATION)
    for name in ("n_bins", "default", "is_ordered"):
        locations[name] = infos[name]
    radices = infos["n_bins"] + infos["has_missing"]
    locations["radix"], locations["n_codes"], locations["divisor"] = radices, radices, 1
    is_sparse = _select_sparse_columns(radices, infos["density"])
    is_wide = (locations["radix"] > BYTE_CODES) & ~is_sparse
    n_byte_fields = max(1, _pack_byte_fields(locations, np.flatnonzero(~is_wide & ~is_sparse)))
    n_wide_fields = int(is_wide.sum())
    locations["byte"][is_wide] = n_byte_fields + 2 * np.arange(n_wide_fields)
    locations["width"][is_wide] = 2
    unbundled_columns = np.concatenate([np.flatnonzero(is_wide), np.flatnonzero(is_sparse)])
    starts = np.cumsum(np.append(n_byte_fields * BYTE_CODES, radices[unbundled_columns]))
    locations["start"][unbundled_columns] = starts[:-1]
    wide_starts = starts[:n_wide_fields].astype(np.uint32)
    record_bytes = n_byte_fields + 2 * n_wide_fields
    has_sparse = bool(is_sparse.any())
    factors = infos["penalty_factor"].copy()
    return BinLayout(
        locations, n_byte_fields, wide_starts, record_bytes, int(starts[-1]), has_sparse, factors
    )


def compute_field_masks(layout: BinLayout, column_masks: np.ndarray) -> np.ndarray:
    """Convert (n_trees, n_columns) masks to masks of the byte fields that contain those columns.

    Field 0 is always included, because a node's totals are the sum of its bins.
    """
    field_masks = np.zeros((len(column_masks), layout.n_byte_fields), bool)
    tree_indices, columns = np.nonzero(column_masks & (layout.columns["width"] == 1))
    field_masks[tree_indices, layout.columns["byte"][columns]] = field_masks[:, 0] = True
    return field_masks


def _select_sparse_columns(radices: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Return a mask of the columns whose histograms are cheaper to build from sparse storage."""
    _, n_bits = np.frexp(radices - 1)  # ceil(log2(radices))
    savings = np.minimum(1.0, n_bits / 8) - _SPARSE_VALUE_COST * densities
    return (savings > 0) & (savings[savings > 0].sum() > _SPARSE_ROW_COST)


def _pack_byte_fields(locations: np.ndarray, columns: np.ndarray) -> int:
    """Assign `columns` to byte fields in `locations`, and return the number of fields.

    Each field starts with the unassigned column of the largest radix. Columns are then added in
    ascending order of radix, while the product of the radices is at most BYTE_CODES.
    """
    columns = columns[np.argsort(locations["radix"][columns], kind="stable")]
    radices = locations["radix"][columns].tolist()
    field_indices, divisors = [0] * len(columns), [1] * len(columns)
    code_counts: list[int] = []
    start, stop = 0, len(columns)
    while start < stop:
        stop -= 1
        field_indices[stop], n_codes = len(code_counts), radices[stop]
        while start < stop and n_codes * radices[start] <= BYTE_CODES:
            field_indices[start], divisors[start] = len(code_counts), n_codes
            n_codes *= radices[start]
            start += 1
        code_counts.append(n_codes)
    fields = np.array(field_indices, np.intp)
    locations["divisor"][columns] = divisors
    locations["n_codes"][columns] = np.array(code_counts)[fields]
    locations["byte"][columns], locations["width"][columns] = fields, 1
    locations["start"][columns] = fields * BYTE_CODES
    return len(code_counts)


@inline_or_interpret
def _compute_buffer_offsets(layout: BinLayout, n_rows: int) -> tuple[int, int]:
    """Return the byte offsets of `sparse_indptr` and `sparse_bins` in a tile's buffer."""
    end_of_records = (n_rows * layout.record_bytes + RECORD_PADDING + 2) // 4 * 4
    return end_of_records, end_of_records + 4 * (n_rows + 1) * layout.has_sparse
