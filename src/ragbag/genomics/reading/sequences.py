"""The form that sequences take in a batch, and the calls to the kernel that writes them."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ragbag.batch import buffers
from ragbag.batch.columns import Batch
from ragbag.errors import UsageError
from ragbag.genomics.inputs.arguments import choice
from ragbag.genomics.kernels import render as kernels
from ragbag.genomics.kernels.calls import CALL
from ragbag.genomics.kernels.lines import LEVELS, LINE
from ragbag.genomics.reading.sharing import share
from ragbag.genomics.store.reference import Reference
from ragbag.kernels.memory import address_of
from ragbag.kernels.output import should_stream
from ragbag.schema import Schema, Tensor
from ragbag.schema.dtypes import UINT8, Array, DType, Int64Array, as_dtype

FindCalls: TypeAlias = Callable[[slice], tuple[Array, Int64Array]]
"""Gives the calls of some rows' haplotypes, and where each haplotype's begin."""

THREAD_BYTES = 2 * 2**20
"""The least output that is worth waking a thread for."""

HIT_WEIGHT, UNKNOWN_WEIGHT = 4, 1
"""What a haplotype adds to a channel's level. Sums over two haplotypes are all distinct."""

LETTER_OPTIONS = ("encoding", "dtype", "channels", "alphabet", "unknown", "soft_mask")
"""Those that say only how letters are written."""

_SOFT_MASKS = ("upper", "keep", "N")
_ANY_SEQUENCE = {
    *("haplotypes='random'", "reference", "coordinates"),
    *("snvs_only", "missing", "soft_mask='N'"),
}
_APPLIES = {
    "onehot": _ANY_SEQUENCE | {"dtype", "channels", "alphabet", "unknown", "haplotypes"},
    "tokens": _ANY_SEQUENCE | {"dtype", "alphabet"},
    "bytes": _ANY_SEQUENCE | {"soft_mask"},
    "genotypes": {"snvs_only"},
}
"""The options, or values of options, that mean something for each encoding."""

_MEMBER = {name: place for place, name in enumerate(kernels.JOB.names or ())}
"""Each member's word in a job. Setting it by name through NumPy would slow small reads."""


@dataclasses.dataclass(frozen=True)
class SequenceOptions:
    """How sequences are delivered. `open` describes each option."""

    length: int
    encoding: str = "onehot"
    dtype: Any = None
    channels: str = "last"
    alphabet: str = "ACGT"
    unknown: float = 0
    haplotypes: str = "both"
    reference: bool = False
    coordinates: bool = False
    snvs_only: bool = False
    missing: str = "reference"
    soft_mask: str = "upper"

    @classmethod
    def from_options(
        cls, length: int, options: Mapping[str, Any], allowed: Sequence[str], caller: str
    ) -> SequenceOptions:
        for name in options:
            choice(f"an option of {caller}()", name, allowed)
        form = cls(length, **options)
        if form.encoding == "genotypes":
            raise UsageError(f'{caller}() gives sequences, not "genotypes".')
        return form

    def __post_init__(self) -> None:
        choice("encoding", self.encoding, tuple(_APPLIES))
        choice("channels", self.channels, ("last", "first"))
        choice("haplotypes", self.haplotypes, ("both", "random", "mean"))
        choice("missing", self.missing, ("reference", "N"))
        choice("soft_mask", self.soft_mask, _SOFT_MASKS)
        if not isinstance(self.alphabet, str) or sorted(self.alphabet) != list("ACGT"):
            raise UsageError(f"alphabet must be A, C, G and T in any order, not {self.alphabet!r}.")
        if not isinstance(self.unknown, numbers.Real) or not 0 <= self.unknown <= 1:
            raise UsageError(f"unknown must be a number from 0 to 1, not {self.unknown!r}.")
        self._check_options_apply()
        self._levels  # noqa: B018 (refuses a dtype that cannot hold the values)

    def _check_options_apply(self) -> None:
        allowed = {"length", "encoding", *_APPLIES[self.encoding]}
        if self.encoding == "bytes" and self._dtype == UINT8:
            allowed.add("dtype")
        for option in dataclasses.fields(self):
            value = getattr(self, option.name)
            # A NumPy dtype can equal None, so None is not compared.
            if value is None or (option.default is not None and value == option.default):
                continue
            setting = f"{option.name}={value!r}"
            if option.name not in allowed and setting not in allowed:
                raise UsageError(f"{setting} does not apply to encoding={self.encoding!r}.")

    @property
    def copies(self) -> int:
        """The haplotypes that are rebuilt for each record."""
        return 1 if self.haplotypes == "random" else 2

    @cached_property
    def schema(self) -> Schema:
        shape: tuple[int, ...] = (self.length,)
        if self.encoding == "onehot":
            shape = (self.length, 4) if self.channels == "last" else (4, self.length)
        both = (2,) if self.haplotypes == "both" else ()
        schema: Schema = {"haplotypes": Tensor(self._dtype, both + shape)}
        if self.reference:
            schema["reference"] = Tensor(self._dtype, shape)
        if self.coordinates:
            shape = (2, self.length) if self.copies == 2 else (self.length,)
            schema["coordinates"] = Tensor("int32", shape)
        return schema

    @cached_property
    def _levels(self) -> Int64Array | None:
        """Each level that the kernel can compute, with the bits of its value in the dtype."""
        dtype = self._dtype
        if self.encoding == "tokens":
            levels = values = np.array([1, 2, 3, 4, 4])  # the last only fills the table
        else:
            # How many of the haplotypes have the channel's base, and how many an unknown one.
            hits, unknowns = np.array([[1, 2, 1, 0, 0], [0, 0, 1, 1, 2]])
            levels = hits * HIT_WEIGHT + unknowns * UNKNOWN_WEIGHT
            values = hits + unknowns * self.unknown
            values = values / 2 if self.haplotypes == "mean" else values * (hits + unknowns == 1)
        elements = values.astype(dtype)
        is_whole = dtype.kind in "biu"
        if dtype.kind == "c" or (is_whole and (elements != values).any()):
            raise UsageError(f"dtype {dtype} cannot hold {sorted({*values.tolist()})}.")
        if is_whole and dtype.itemsize == 1 and not self.unknown:
            return None
        bits = elements.view(f"u{dtype.itemsize}").astype(np.uint64).view(np.int64)
        return np.stack([levels, bits], 1).reshape(LEVELS, 2)

    @cached_property
    def _dtype(self) -> DType:
        natural = "float32" if self.haplotypes == "mean" or self.unknown % 1 else "uint8"
        return as_dtype(natural if self.dtype is None else self.dtype)

    @cached_property
    def _job(self) -> Int64Array:
        job = np.zeros(1, kernels.JOB)
        onehot = kernels.CHANNELS_LAST if self.channels == "last" else kernels.CHANNELS_FIRST
        job["form"] = {"bytes": kernels.BYTES, "tokens": kernels.TOKENS}.get(self.encoding, onehot)
        job["length"], job["itemsize"] = self.length, self._dtype.itemsize
        job["copies"], job["is_mean"] = self.copies, self.haplotypes == "mean"
        job["alphabet"] = int.from_bytes(self.alphabet.encode(), "little")
        job["weights"] = 1 if self._levels is None else HIT_WEIGHT | UNKNOWN_WEIGHT << 8
        job["soft_mask"] = _SOFT_MASKS.index(self.soft_mask)
        job["snvs_only"], job["marks_missing"] = bool(self.snvs_only), self.missing == "N"
        return job.view(np.int64)

    @cached_property
    def of_reference(self) -> SequenceOptions:
        """The format of the reference alongside: one haplotype, with no calls."""
        return dataclasses.replace(self, dtype=self._dtype, haplotypes="random")

    def render(self, reference: Reference, rows: Array, find_calls: FindCalls) -> Batch:
        """The sequences of each row's window."""
        schema: Any = self.schema
        batch = {
            name: buffers.empty((len(rows), *field.shape), field.dtype)
            for name, field in schema.items()
        }
        size = sum([array.nbytes for array in batch.values()])
        streams = should_stream(size)

        def write(part: slice) -> None:
            target, coordinates = batch["haplotypes"], batch.get("coordinates")
            self._write(reference, rows, part, find_calls, target, coordinates, streams)
            if self.reference:
                target = batch["reference"]
                self.of_reference._write(reference, rows, part, no_calls, target, None, streams)

        if size < 2 * THREAD_BYTES:
            write(slice(0, len(rows)))
        else:
            share(write, len(rows), size // THREAD_BYTES)
        return batch

    def _write(
        self,
        reference: Reference,
        rows: Array,
        part: slice,
        find_calls: FindCalls,
        target: Array,
        coordinates: Array | None,
        streams: bool,
    ) -> None:
        def render(job: int) -> None:
            calls, bounds = find_calls(part)  # afresh each time, as the kernel alters them
            kernels.render(
                job,
                address_of(rows) + part.start * rows.itemsize,
                part.stop - part.start,
                address_of(calls),
                address_of(bounds),
                address_of(target[part]),
                0 if coordinates is None else address_of(coordinates[part]),
            )

        self.run(render, reference, self.length, streams=streams)

    def run(
        self, kernel: Callable[[int], None], reference: Reference, longest: int, *, streams: bool
    ) -> None:
        """Call a kernel with a JOB's address until it has found every page that it needs."""
        scratch = buffers.empty((kernels.STAGING_BYTES + 2 * longest + 9 * LINE,), UINT8)
        job = self._job.copy()
        words = job.data
        words[_MEMBER["scratch"]] = address_of(scratch) + -address_of(scratch) % LINE
        words[_MEMBER["levels"]] = 0 if self._levels is None else address_of(self._levels)
        words[_MEMBER["pages"]] = address_of(reference.pages.spans)
        words[_MEMBER["wanted"]] = address_of(reference.pages.wanted)
        words[_MEMBER["last_page"]] = len(reference.pages.spans) - 1
        words[_MEMBER["streams"]] = streams
        while True:
            words[_MEMBER["lacks_pages"]] = 0
            kernel(address_of(job))
            if not words[_MEMBER["lacks_pages"]]:
                return
            reference.pages.load_wanted()


def no_calls(part: slice) -> tuple[Array, Int64Array]:
    return np.empty(0, CALL), np.zeros(part.stop - part.start + 1, np.int64)
