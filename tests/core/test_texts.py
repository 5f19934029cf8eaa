"""Long texts are decoded by a kernel, which must agree with Python's own decoder."""

import sys

import numpy as np
import pytest

from ragbag.batch import objects
from ragbag.kernels.memory import address_of

ALPHABETS = [
    "a\0\x7f",
    "a" * 40 + "\x80\xff",
    "a" * 40 + "é\u0100",
    "\u07ff\u0800\ud7ff\ue000\uffff",
]
ALPHABETS += ["a" * 20 + "é語\U00010000\U0010ffff"]
NOT_UTF8 = ["80", "c0af", "c1bf", "c3", "c341", "e09fbf", "e282", "eda080", "edbfbf", "f08fbfbf"]
NOT_UTF8 += ["f4908080", "f5808080", "f8888080", "ff", "c3a9a9"]


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(objects, "LARGE_LIST_BYTES", 0)
    monkeypatch.setattr(objects, "LARGE_TEXT_BYTES", 0)

    def make(values):
        arrays = [np.frombuffer(value, np.uint8).copy() for value in values]
        spans = np.array([(address_of(array), len(array)) for array in arrays])
        return objects.make_objects(spans, is_text=True)

    return make


@pytest.mark.parametrize("alphabet", ALPHABETS, ids=range(len(ALPHABETS)))
def test_texts_are_those_that_python_would_make(make, alphabet):
    rng, sizes = np.random.default_rng(0), (0, 1, 2, 31, 32, 33, 64, 65, 100, 150)
    texts = ["".join(alphabet[n] for n in rng.integers(len(alphabet), size=size)) for size in sizes]
    made, fault = make([text.encode() for text in texts])
    assert (made, fault) == (texts, None)
    assert [text.isascii() for text in made] == [text.isascii() for text in texts]
    assert list(map(sys.getsizeof, made[2:])) == list(map(sys.getsizeof, texts[2:]))


@pytest.mark.parametrize("wrong", [*map(bytes.fromhex, NOT_UTF8)], ids=NOT_UTF8)
def test_the_text_that_is_not_utf8_is_found(make, wrong):
    for before, after in ((b"", b""), (b"a" * 31, b"a" * 40), ("語".encode() * 12, b"")):
        assert make([b"sound", before + wrong + after, b"sound"])[1] == 1
