"""A sampling profiler, such as a Dask worker's, keeps frames and their local variables alive."""

import sys

from tests.storage.sources.helpers import read_source


def test_csv_is_read_while_a_profiler_holds_frames(tmp_path):
    (tmp_path / "t.csv").write_text("n,text\n" + "".join(f'{n},"a\nb"\n' for n in range(20_000)))
    frames = []
    sys.setprofile(lambda frame, event, argument: frames.append(frame))
    try:
        table = read_source(tmp_path / "t.csv", batch_bytes=30_000)
    finally:
        sys.setprofile(None)
    assert table.to_pydict() == {"n": list(range(20_000)), "text": ["a\nb"] * 20_000}
