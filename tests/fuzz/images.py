"""Targets for the image kernels. What they read, write and work in all lies against guard pages."""

import io
import math
import struct
from unittest import mock

import numpy as np
from pictures import png_file, rare_images
from support import assert_same

import ragbag as rb
from fuzz.mutation import Arena, mutate, overwrite
from ragbag.images import codecs
from ragbag.images.crops import DRAWS
from ragbag.images.decode import Headers, decode_images
from ragbag.images.jobs import fill_together
from ragbag.images.kernels import fill, resize
from ragbag.images.kernels.unfilter import unfilter
from ragbag.images.pillow import MODES
from ragbag.kernels.jit import kernel
from ragbag.kernels.memory import WORD, address_of

resize_box = kernel(resize.resize)

JPEG_STYLES = [
    {"subsampling": "4:4:4", "quality": 100},
    {"subsampling": "4:2:0", "quality": 30, "optimize": True},
    {"subsampling": "4:2:2", "quality": 97, "optimize": True, "restart_marker_blocks": 3},
    {"subsampling": "4:2:0", "restart_marker_rows": 1},
]
JPEG_SIZE = 45, 70
MOST_PIXELS = 2**18
PNG_COLOURS = {1: 0, 2: 4, 3: 2, 4: 6}


def _noise(random, *shape):
    return np.frombuffer(random.randbytes(math.prod(shape)), np.uint8).reshape(shape)


def _span(random, size):
    """A start and an extent."""
    start, stop = sorted(random.sample(range(size + 1), 2))
    return start, stop - start


def _room(random, arena, size):
    return arena.take(random, size + -size % WORD)


def _guarded_by(random, arenas):
    """A `buffers.empty` that takes each array from the next of the arenas."""

    def empty(shape, dtype, **options):
        size = math.prod(shape) * dtype.itemsize
        return _room(random, next(arenas), size)[:size].view(dtype).reshape(shape)

    return empty


def _strictly_decoded(file):
    """None if libjpeg so much as warns."""
    import simplejpeg

    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(file)
        return simplejpeg.decode_jpeg(file) if height * width <= MOST_PIXELS else None
    except (ValueError, KeyError):
        return None


def jpeg_cuts(folder):
    """Where libjpeg finds the whole file sound, a box of it must have exactly its pixels."""
    from PIL import Image

    rng, seeds = np.random.default_rng(0), []
    ramp = np.add.outer(*map(np.arange, JPEG_SIZE))[..., None] * [1, 2, 3]
    comment = bytes(fill.FEW_BYTES)  # a shorter file would be left to libjpeg
    for noise in (1, 20, 256):
        picture = Image.fromarray((ramp + rng.integers(noise, size=ramp.shape)).astype(np.uint8))
        for mode, style in [("L", {}), *(("RGB", style) for style in JPEG_STYLES)]:
            picture.convert(mode).save(file := io.BytesIO(), "JPEG", comment=comment, **style)
            seeds.append(file.getvalue())
    files, arenas = Arena(2 * max(map(len, seeds)) + 12), [Arena(2**22) for _ in range(4)]

    def case(random):
        seed, way = random.choice(seeds), random.randrange(4)
        frame, scan = seed.index(b"\xff\xc0"), seed.index(b"\xff\xda")
        headers = [(frame, frame + 19), (frame, scan), (scan, scan + 14)]
        file = overwrite(random, seed, *random.choice(headers)) if way < 2 else mutate(random, seed)
        (top, height), (left, width) = (_span(random, size) for size in JPEG_SIZE)
        data, free = files.copy(random, file), iter(arenas)
        try:
            headers = Headers(rb.Image(), [data.data])
        except rb.Error:
            assert file != seed
            return
        rows, columns = headers.sizes[0]
        if rows * columns > MOST_PIXELS or top + height > rows or left + width > columns:
            return
        out = next(free).take(random, height * width * 3).reshape(height, width, 3)
        with mock.patch("ragbag.batch.buffers.empty", _guarded_by(random, free)):
            box = np.array([top, left, height, width])
            is_left_over = fill_together(out, 3, headers.sources, box, np.zeros(1, bool), None)
        assert not is_left_over or file != seed
        if not is_left_over and (whole := _strictly_decoded(file)) is not None:
            assert_same(out, whole[top:, left:][:height, :width])

    return case


def png_rows(folder):
    """Any bytes under any filters, alone and in a file with sound checksums, against Pillow."""
    from PIL import Image

    sources, targets = Arena(2**13), Arena(2**13)

    def case(random):
        height, width, channels = random.randint(1, 9), random.randint(1, 70), random.randint(1, 4)
        rows = b"".join(
            bytes([random.randrange(5)]) + random.randbytes(width * channels) for _ in range(height)
        )
        rows = overwrite(random, rows)
        source, target = sources.copy(random, rows), targets.take(random, len(rows) - height)
        is_sound = not unfilter(
            address_of(target), address_of(source), height, width * channels, channels
        )
        assert is_sound == (max(rows[:: 1 + width * channels]) < 5)

        def by_pillow(file):
            return np.atleast_3d(Image.open(io.BytesIO(file)).convert(MODES[channels]))

        header = struct.pack(">IIBB3x", width, height, 8, PNG_COLOURS[channels])
        if is_sound:
            assert_same(target.reshape(height, width, channels), by_pillow(png_file(header, rows)))
        way = random.randrange(3)
        file = png_file(
            overwrite(random, header) if way == 1 else header,
            mutate(random, rows) if way == 2 else rows,
        )
        try:
            if math.prod(codecs.header_of(file).size) > MOST_PIXELS or file[24] == 16:
                return  # Pillow rounds 16 bits in a way of its own
            found = codecs.decode(file, rb.Image(channels=channels))
        except rb.Error:
            assert way or not is_sound
        else:
            assert_same(found, by_pillow(file))

    return case


def resizes(folder):
    """A file decides the source's size, so that must be safe whatever it is."""
    from PIL import Image

    sources, targets, rooms = Arena(2**17), Arena(2**17), Arena(2**17)

    def case(random):
        sizes = [random.randint(1, random.choice([3, 20, 150])) for _ in range(4)]
        (*size, rows, columns), channels, flip = sizes, random.randint(1, 4), random.random() < 0.5
        pixels = _noise(random, *size, channels)
        factor = random.choice([1, 1, 2, 4, 8])  # a JPEG that is decoded small has such a box
        (top, height), (left, width) = (
            [each / factor for each in _span(random, side * factor)] for side in size
        )
        spare = resize.VECTOR if width * channels < resize.VECTOR else 0
        source = sources.copy(random, pixels.tobytes() + bytes(spare))
        target = targets.take(random, rows * columns * channels).reshape(rows, columns, channels)
        room = _room(random, rooms, resize.scratch_bytes(*size, rows, columns))
        resize_box(
            *(address_of(source), *size, channels, top, left, height, width),
            *(address_of(target), rows, columns, flip, address_of(room)),
        )
        touched = pixels[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]
        box = left % 1, top % 1, left % 1 + width, top % 1 + height
        planes = [
            Image.fromarray(touched[..., n]).resize((columns, rows), Image.Resampling.BILINEAR, box)
            for n in range(channels)
        ]
        # Each weight is rounded to 8 bits, which can move a pixel by half a level.
        most = 2 + max(height / rows, 1) + max(width / columns, 1)
        found = target[:, ::-1] if flip else target
        assert np.abs(np.dstack(planes) - found.astype(int)).max() <= most

    return case


def rare_files(folder):
    """Valid but rare files of every kind, whole and damaged, decoded into guarded memory."""
    seeds, arenas = list(rare_images().values()), [Arena(2**23) for _ in range(7)]
    fields = [
        rb.Image(),
        rb.Image(8, orient=True),
        rb.Image(20, crop="random", flip=True, channels=4, orient=True),
        rb.Image((3, 40), crop="center", channels=1),
        rb.Image(channels=1, nearest=True, dtype="int32", orient=True),
        rb.Image(8, channels=2, dtype="uint16"),
    ]

    def case(random):
        seed, field, free = random.choice(seeds), random.choice(fields), iter(arenas)
        file = random.choice([seed, overwrite(random, seed, 0, 64), mutate(random, seed)])

        draws = np.random.default_rng(random.getrandbits(32)).random((1, DRAWS))
        try:
            if math.prod(codecs.header_of(file).size) <= MOST_PIXELS:
                with mock.patch("ragbag.batch.buffers.empty", _guarded_by(random, free)):
                    assert field.delivered.fits(decode_images(field, [file], draws)[0].shape)
        except rb.Error:
            assert file != seed or field.dtype != np.uint8

    return case
