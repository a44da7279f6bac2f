import pyarrow as pa

from dtrees_storage.temporary import SpillFile


def test_spilled_streams_can_be_read_interleaved():
    plain = pa.record_batch({"number": [1.5, None, 3.0], "text": ["a", None, "ccc"]})
    encoded = [pa.record_batch({"c": pa.array(text).dictionary_encode()}) for text in ("ab", "cd")]
    expected = [[plain[:1], plain[1:]], encoded]
    spill_file = SpillFile()
    streams = list(map(spill_file.spill_batches, expected))
    assert list(zip(*streams, strict=True)) == list(zip(*expected, strict=True))
    spill_file.close()
