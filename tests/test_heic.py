"""HEIC photos, which are put together here as phones do: a grid of HEVC tiles, a turn and an EXIF tag."""

import io
import random
import struct

import av
import numpy as np
import pytest
from PIL import Image

import msr_framework as msr

TILE = 64
COLOURS = np.array(
    [[(200, 30, 30), (30, 200, 30), (30, 30, 200)], [(0, 0, 0), (240, 240, 240), (200, 200, 0)]]
)
PICTURE = COLOURS.repeat(TILE, 0).repeat(TILE, 1).astype(np.uint8)


def box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def full(name, *parts, version=0):
    return box(name, bytes([version, 0, 0, 0]), *parts)


def shorts(*numbers):
    return struct.pack(f">{len(numbers)}H", *numbers)


def coded(tiles, form):
    """The decoder's settings, and each tile as a key frame."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        settings = "keyint=1:qp=4:log-level=none:pools=none:range=full:colormatrix=smpte170m"
        stream = container.add_stream("libx265", 1, {"x265-params": settings}, pix_fmt=form)
        stream.height, stream.width, _ = tiles[0].shape
        for tile in tiles:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(tile))
            container.mux(stream.encode(frame.reformat(format=form, dst_color_range="JPEG")))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        settings = container.streams.video[0].codec_context.extradata
        return settings, [bytes(packet) for packet in container.demux() if packet.size]


def heic(size=(180, 120), quarters=0, form="yuv420p", stated=None):
    """`PICTURE` cropped to `size`, to be turned left by `quarters`. The header says that it is `stated`."""
    settings, tiles = coded([tile for row in np.split(PICTURE, 2) for tile in np.split(row, 3, 1)], form)
    exif = Image.Exif()
    exif[0x0112] = (1, 8, 3, 6)[quarters]
    items = [(b"grid", bytes([0, 0, 1, 2]) + shorts(*size)), (b"Exif", b"\0\0\0\6" + exif.tobytes())]
    items += [(b"hvc1", tile) for tile in tiles]
    tile_ids = range(3, len(items) + 1)
    names, places, offset = [], [], 0
    for number, (kind, data) in enumerate(items, 1):
        names.append(box(b"infe", bytes([2, 0, 0, number > 1]), shorts(number, 0), kind, b"\0"))
        places.append(shorts(number, 1, 0, 1) + struct.pack(">II", offset, len(data)))
        offset += len(data)
    sizes = [full(b"ispe", struct.pack(">II", *it)) for it in (stated or size, (TILE, TILE))]
    properties = box(b"ipco", *sizes, box(b"irot", bytes([quarters])), box(b"hvcC", settings))
    # Each item has two properties, by their numbers. The high bit marks one that a reader must know.
    links = [shorts(1) + b"\2\1\x83", *(shorts(number) + b"\2\2\x84" for number in tile_ids)]
    return box(b"ftyp", b"heic\0\0\0\0mif1heic") + full(
        b"meta",
        full(b"hdlr", bytes(4), b"pict", bytes(13)),
        full(b"pitm", shorts(1)),
        full(b"iinf", shorts(len(items)), *names),
        full(b"iref", box(b"dimg", shorts(1, len(tiles), *tile_ids)), box(b"cdsc", shorts(2, 1, 1))),
        box(b"iprp", properties, full(b"ipma", struct.pack(">I", len(links)), *links)),
        full(b"iloc", b"\x44\0", shorts(len(items)), *places, version=1),
        box(b"idat", *(data for _, data in items)),
    )


@pytest.mark.parametrize(("quarters", "form"), [(0, "yuv420p"), (3, "yuv420p"), (2, "yuv420p10le")])
def test_a_tiled_photo_is_whole_cropped_and_turned_once(quarters, form):
    data, expected = heic(quarters=quarters, form=form), np.rot90(PICTURE[:120, :180], quarters)
    image = msr.load_image(data).numpy()
    assert image.shape == expected.shape
    assert np.abs(image.astype(int) - expected).mean() < 3
    assert msr.count_pixels(data) == 120 * 180


@pytest.mark.parametrize("read", [msr.load_image, msr.count_pixels])
def test_the_limit_on_pixels_holds(read):
    with pytest.raises(msr.MediaError, match="9000 x 9000, and the limit is 80 megapixels"):
        read(heic((9000, 9000)))


def test_a_photo_that_is_larger_than_its_header_says_is_refused():
    with pytest.raises(msr.MediaError, match="cannot read the image data"):
        msr.load_image(heic(stated=(64, 64)))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_damaged_photo_gives_a_picture_or_a_media_error():
    data, chance = heic(), random.Random(0)
    with pytest.raises(msr.MediaError, match="cannot read the image data"):
        msr.load_image(data[:-40])
    for _ in range(100):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.randrange(256)
        try:
            assert msr.load_image(damaged).shape[2] == 3
        except msr.MediaError as error:
            assert "cannot read the image data" in str(error)
