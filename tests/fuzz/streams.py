"""Targets for what lies around a file's content: compression, and a web server's replies."""

import bz2
import contextlib
import gzip
import lzma
import zlib

import pyarrow as pa

from fuzz.mutation import Arena, edit_text, mutate
from ragbag.reader.compression import DamagedStreamError, inflate, inflated_head
from ragbag.storage.remote import headers, retries
from ragbag.storage.remote.services.web import _linked_from

CONTENT = b"".join(b"%d\n" % number**3 for number in range(100))
COMPRESSORS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def compressed_streams(folder):
    """Two streams end to end. Where they have checksums, what is read whole is what was written."""
    seeds = {codec: 2 * compress(CONTENT) for codec, compress in COMPRESSORS.items()}
    arena = Arena(2**14)

    def case(random):
        codec, seed = random.choice(list(seeds.items()))
        changed = random.choice([seed, *[mutate(random, seed)] * 9])
        assert len(inflated_head(changed, codec, 16)) <= 16
        try:
            found = b"".join(
                inflate(arena.copy(random, changed), codec, random.choice([64, 2**20]))
            )
        except DamagedStreamError:
            assert changed != seed
            return
        assert found == 2 * CONTENT or changed != seed
        assert not found.replace(CONTENT, b"") or codec == "zstd"

    return case


HEADERS = {
    "Content-Length": "1000",
    "Content-Range": "bytes 10-19/1000",
    "Content-Encoding": "gzip, identity",
    "ETag": f'W/"{"0a" * 16}-gzip"',
    "Date": "Wed, 21 Oct 2015 07:28:00 GMT",
    "Retry-After": "Wed, 21 Oct 2015 07:28:30 +0000",
    "RateLimit": '"api";r=0;t=5',
    "x-goog-hash": "crc32c=AAAAAA==, md5=AAAAAAAAAAAAAAAAAAAAAA==",
}
HEADER_BITS = [*' ,;:=-/*"+', "é", "²", "0", "9" * 30]


def web_headers(folder):
    def case(random):
        name = random.choice(list(HEADERS))
        value = edit_text(random, HEADERS[name], HEADER_BITS).decode(errors="surrogateescape")
        given = {key: each for key, each in HEADERS.items() if random.random() < 0.7} | {
            name: value
        }
        with contextlib.suppress(ConnectionError):
            reply = headers.reply_of(random.choice([200, 206]), given)
            assert min(reply.start or 0, reply.size or 0) >= 0
        headers.time_in(value)
        with contextlib.suppress(retries.GaveUpError):
            seconds = retries.Retries().pause_after(retries.StatusError(429, given, ""))
            assert 0 <= seconds <= retries.LONGEST_ASKED_PAUSE_SECONDS

    return case


PAGE = """<!DOCTYPE html><base href="/data/"><!-- files --><a href="../">up</a>
<a href="a%20b.tar">a</a> <A HREF='/data/inner/'>inner</A> <a href=http://127.0.0.1/data/c?x=1>"""
PAGE_BITS = [*"<>\"'=/[]?#&:\\\0", "../", "%2F", "%2e%2e", "%ff", "<![", "<!", "&#", "//"]


def web_pages(folder):
    """Whatever a folder's page says, it gives only names within that folder."""

    def case(random):
        page = edit_text(random, PAGE, PAGE_BITS).decode(errors="replace")
        found = _linked_from("http://127.0.0.1/data/", page)
        assert all(name.strip(".") and "/" not in name for name in [*found.files, *found.folders])
        assert (list(found.files), found.folders) == (["a b.tar", "c"], ["inner"]) or page != PAGE

    return case
