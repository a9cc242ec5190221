"""What happens to models' files."""

import random


def overwrite(place):
    """As `cp` does, to a file or to all in a folder. Lengths stay, so a fault is no crash."""
    for file in [place] if place.is_file() else filter(lambda file: file.is_file(), place.rglob("*")):
        file.write_bytes(random.Random(0).randbytes(file.stat().st_size))


def zero(file, start=0.5, end=1.0):
    """A share of the file, as a download leaves it that claimed the room and did not finish."""
    data = bytearray(file.read_bytes())
    first, last = int(start * len(data)), int(end * len(data))
    data[first:last] = bytes(last - first)
    file.write_bytes(data)
