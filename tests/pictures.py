"""Image files that are valid, but that Pillow cannot write or that people seldom make."""

import io
import struct
import zlib

import numpy as np

ADAM7 = np.array(
    [
        [1, 6, 4, 6, 2, 6, 4, 6],
        [7, 7, 7, 7, 7, 7, 7, 7],
        [5, 6, 5, 6, 5, 6, 5, 6],
        [7, 7, 7, 7, 7, 7, 7, 7],
        [3, 6, 4, 6, 3, 6, 4, 6],
        [7, 7, 7, 7, 7, 7, 7, 7],
        [5, 6, 5, 6, 5, 6, 5, 6],
        [7, 7, 7, 7, 7, 7, 7, 7],
    ]
)
"""The pass that holds each pixel of an interlaced PNG, as the specification draws it."""

COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


def png_file(header, rows, *more):
    chunks = [b"IHDR" + header, *more, b"IDAT" + zlib.compress(rows, 1), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def png(width, height, depth, colour, rows):
    return png_file(struct.pack(">IIBB3x", width, height, depth, colour), rows)


def png_of(samples, depth, *chunks, interlaced=False):
    """A PNG that stores exactly these numbers. With a PLTE chunk, they index a palette."""
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    passes = ADAM7[np.ix_(np.arange(height) % 8, np.arange(width) % 8)] * interlaced
    rows = b""
    for number in np.unique(passes):
        for row, is_in_pass in zip(samples, passes == number, strict=True):
            bits = row[is_in_pass].reshape(-1, 1) >> np.arange(depth)[::-1] & 1
            rows += b"\0" + np.packbits(bits).tobytes() if bits.size else b""
    colour = 3 if any(chunk[:4] == b"PLTE" for chunk in chunks) else COLOUR_TYPES[channels]
    header = struct.pack(">IIBBxxB", width, height, depth, colour, interlaced)
    return png_file(header, rows, *chunks)


def tiff_of(samples, photometric=1):
    """An uncompressed TIFF of any dtype."""
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {277: channels, 278: height, 279: samples.nbytes}
    tags[339] = " uif".index(samples.dtype.kind)
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + samples.nbytes)
    return start + samples.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)


def lossless_jpeg(height, width, components=3):
    """Every sample differs by zero from its prediction, so every pixel is 128."""

    def segment(kind, content):
        return struct.pack(">BBH", 0xFF, kind, len(content) + 2) + content

    names = [bytes([name]) for name in b"RGB"[:components]]
    frame = struct.pack(">BHHB", 8, height, width, components)
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xC3, frame + b"".join(name + b"\x11\0" for name in names)),
            segment(0xC4, b"\0\1" + bytes(16)),
            segment(0xDA, bytes([components]) + b"\0".join(names) + b"\0\1\0\0"),
            bytes(-(-height * width * components // 8)),
            b"\xff\xd9",
        ]
    )


def saved(pixels, format, mode=None, orientation=None, **options):
    from PIL import Image

    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    (picture.convert(mode) if mode else picture).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def rare_images():
    """Files by what is rare in them. `rb.Image()` reads them all."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(70, 90, 3), dtype="u1")
    small, deep = pixels[:9, :11], rng.integers(2**16, size=(9, 11, 4), dtype="u2")
    baseline = saved(pixels, "JPEG", quality=98, subsampling="4:4:4")
    return {
        "lossless JPEG": lossless_jpeg(160, 200),
        "lossless grey JPEG": lossless_jpeg(200, 160, 1),
        "extended JPEG": baseline.replace(b"\xff\xc0", b"\xff\xc1", 1),
        "JPEG with fill bytes": baseline.replace(b"\xff\xdb", b"\xff\xff\xff\xdb", 1),
        "JPEG with stray bytes": baseline.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        "JPEG with a tail": baseline + lossless_jpeg(300, 300),
        "JPEG with a thumbnail": saved(pixels, "JPEG", comment=lossless_jpeg(8, 8)),
        "progressive JPEG": saved(pixels, "JPEG", progressive=True),
        "RGB JPEG": saved(pixels, "JPEG", keep_rgb=True),
        "CMYK JPEG": saved(pixels, "JPEG", "CMYK"),
        "turned JPEG": saved(pixels, "JPEG", orientation=7, quality=98),
        "thin JPEG": saved(pixels[:1], "JPEG"),
        "turned PNG": saved(small, "PNG", orientation=6),
        "interlaced PNG": png_of(small, 8, interlaced=True),
        "interlaced 16-bit PNG": png_of(deep, 16, interlaced=True),
        "2-bit PNG with a clear grey": png_of(small[..., 0] % 4, 2, b"tRNS\0\2"),
        "4-bit palette": png_of(small[..., 0] % 16, 4, b"PLTE" + rng.bytes(48), b"tRNS\x80"),
        "16-bit TIFF": tiff_of(deep[..., 0]),
        "inverted TIFF": tiff_of(small[..., 0], photometric=0),
        "turned LZW TIFF": saved(small, "TIFF", orientation=8, compression="tiff_lzw"),
        "PGM of 20 levels": b"P5 11 9 19 " + (small[..., 0] % 20).tobytes(),
    } | {name: saved(small, name) for name in ("WEBP", "GIF", "BMP", "JPEG2000", "TGA", "PCX")}
