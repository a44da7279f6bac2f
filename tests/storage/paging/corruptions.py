"""Functions that corrupt a file."""


def remove_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


CORRUPTIONS = [remove_file, truncate_file, flip_bit]
