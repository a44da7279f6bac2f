import pytest

from dtrees_storage.sources.source import split_into_spans


@pytest.mark.parametrize(
    ("mebibytes", "n_spans"), [(1, 1), (33, 2), (65, 4), (150, 8), (256, 8), (257, 16), (520, 24)]
)
def test_spans_cover_a_file_and_divide_among_two_four_or_eight_threads(mebibytes, n_spans):
    size = mebibytes * 2**20
    spans = split_into_spans(size, size)
    assert len(spans) == n_spans
    assert [span.start for span in spans] + [size] == [0] + [span.stop for span in spans]
