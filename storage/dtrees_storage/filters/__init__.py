"""Row filters: their syntax, their evaluation by PyArrow, and the skipping of blocks by bounds."""

from dtrees_storage.filters.binding import BoundFilter, FilterEvaluator, bind_filter
from dtrees_storage.filters.bounds import ColumnBounds, Match
from dtrees_storage.filters.predicates import Filter, list_filter_columns
from dtrees_storage.filters.where import parse_where

__all__ = [
    "BoundFilter",
    "ColumnBounds",
    "Filter",
    "FilterEvaluator",
    "Match",
    "bind_filter",
    "list_filter_columns",
    "parse_where",
]
