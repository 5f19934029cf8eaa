import os
from pathlib import Path

import numpy as np
import pytest
from sounds import KINDS, by_soundfile, flac_of_length, sound_file, tones
from typer.testing import CliRunner

import ragbag as rb
from ragbag.audio import codecs
from ragbag.audio.decode import decode_sounds
from ragbag.cli import app
from ragbag.schema.notation import format_field, parse_field

pytest.importorskip("soundfile")
soxr = pytest.importorskip("soxr")


@pytest.fixture
def opened(tmp_path):
    """Undeclared bytes, declared as sounds when they are read."""

    def open_as(files, field):
        rb.write(tmp_path / "a.arrow", [{"audio": file} for file in files], overwrite=True)
        return rb.open(tmp_path / "a.arrow", {"audio": field})

    return open_as


@pytest.fixture(scope="module")
def files():
    return [sound_file(tones(9000 + n, 1 + n % 2), 24_000, kind) for n, kind in enumerate(KINDS)]


@pytest.mark.parametrize("has_memfd", [True, False])
def test_every_kind_has_the_samples_that_soundfile_reads(opened, files, has_memfd, monkeypatch):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    whole, mono, stereo = (
        opened(files, field)[:]["audio"]
        for field in (rb.Audio(mono=False), rb.Audio(), rb.Audio(mono=False, channels=2))
    )
    for row, expected in enumerate(map(by_soundfile, files)):
        # soundfile seeks before it reads, after which mpg123 rounds a little differently.
        np.testing.assert_allclose(whole[row], expected, atol=1e-6, strict=True)
        np.testing.assert_array_equal(mono[row], whole[row].mean(1), strict=True)
        np.testing.assert_array_equal(stereo[row], whole[row][:, [0, -1]], strict=True)


@pytest.mark.parametrize("mono", [True, False])
def test_resampling_is_soxrs(opened, mono):
    cases = [(44_100, 4411), (8000, 1001), (32_000, 1001), (48_000, 1), (16_000, 5), (22_050, 0)]
    files = [sound_file(tones(frames, 3), rate, "float") for rate, frames in cases]
    column = opened(files, rb.Audio(16_000, mono))[:]["audio"]
    for (rate, frames), found in zip(cases, column, strict=True):
        expected = soxr.resample(tones(frames, 3), rate, 16_000)
        np.testing.assert_allclose(found, expected.mean(1) if mono else expected, atol=1e-6)


def test_different_rates_are_no_damage(tmp_path):
    sounds = [sound_file(tones(400), rate) for rate in (8000, 16_000)]
    rb.write(tmp_path / "a.arrow", {"audio": sounds}, {"audio": rb.Audio()})
    assert CliRunner().invoke(app, ["verify", str(tmp_path / "a.arrow")]).exit_code == 0


def test_different_rates_never_share_a_batch_unannounced(tmp_path, opened):
    slow, fast = (sound_file(tones(400), rate) for rate in (8000, 16_000))
    ds = opened([slow, slow, fast], rb.Audio())
    assert len(ds[:2]["audio"]) == 2 and len(ds[2]["audio"]) == 400
    with pytest.raises(rb.SchemaError, match=r"record 2, field 'audio'.* 16000 .* 8000\. Declare"):
        list(rb.Loader(ds, 3))
    reported = opened([slow, slow, fast], rb.Audio(report=True))[:]
    assert reported["audio/rate"].tolist() == [8000, 8000, 16_000]

    # Files that differ in a dtype are gathered apart, and so are the parts of a concatenation.
    paths = [tmp_path / "slow.arrow", tmp_path / "fast.arrow"]
    for path, file, dtype in zip(paths, (slow, fast), ("int8", "int16"), strict=True):
        rb.write(path, {"audio": [file], "n": np.zeros(1, dtype)}, {"audio": rb.Audio()})
    with pytest.raises(rb.SchemaError, match="another that is read with it has 8000"):
        rb.open(paths, {"audio": None, "n": rb.Tensor("int16")})[:]
    with pytest.raises(rb.SchemaError, match="dataset 1 have 16000 samples a second"):
        rb.concat([rb.open(path, ["audio"]) for path in paths])
    joined = rb.concat([rb.open(path, {"audio": rb.Audio(8000)}) for path in paths])
    assert joined[:]["audio"].lengths.tolist() == [400, 200]


def test_files_that_state_no_length_are_read_to_their_end(opened):
    samples = tones(80_000)
    flac, wav = sound_file(samples, kind="flac"), sound_file(samples)
    piped_wav = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]
    samples[8000:] = 0  # so the first frames have a far higher bit rate than the rest
    mp3 = sound_file(samples, kind="mp3", bitrate_mode="VARIABLE", compression_level=0)
    bare_mp3 = mp3[mp3.index(mp3[:2], 4) :]
    assert len(by_soundfile(bare_mp3)) < 40_000
    tag = b"ID3\3\0\0\0\0\1\0" + bytes(128)
    ds = opened([flac_of_length(flac, 0), piped_wav, bare_mp3, tag + bare_mp3], rb.Audio())
    column = ds[:]["audio"]
    for row in (0, 1):
        np.testing.assert_array_equal(column[row], by_soundfile((flac, wav)[row])[:, 0])
    assert 80_000 <= len(column[2]) == len(column[3]) < 83_000
    assert ds.source.lengths("audio", np.arange(4)).tolist() == column.lengths.tolist()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("wav24", "float")])
def test_a_cut_file_is_an_error(opened, kind):
    file = sound_file(tones(48_000), kind=kind)
    for size in (20, len(file) * 2 // 3):
        with pytest.raises(rb.SchemaError, match=r"a.arrow', record 1, field 'audio': .*Bytes"):
            opened([file, file[:size]], rb.Audio())[:]


@pytest.mark.parametrize("kind", ["wav", "mp3", "ogg", "opus"])
def test_files_that_were_joined_are_not_taken_for_the_first_alone(opened, kind):
    file = sound_file(tones(48_000), kind=kind)
    tags = b"TAG" + bytes(125) + b"ID3\3\0\0\0\0\40\0" + b"\xff" * 4096 if kind == "mp3" else b""
    assert len(opened([file + tags], rb.Audio())[0]["audio"]) == 48_000
    for joined in (file + file, file + tags + file):
        with pytest.raises(rb.SchemaError, match="several files that were joined"):
            opened([joined], rb.Audio())[0]


def test_bad_sounds_are_refused_by_record(opened):
    good, unfinished_wav = sound_file(tones(100), kind="flac"), sound_file(tones(0)) + bytes(4000)
    for bad, field, words in [
        (b"", rb.Audio(), "expected a WAV"),
        (b"\0\0\0\x1cftypM4A \0\0\2\0", rb.Audio(), "expected a WAV.*ftypM4A"),
        (unfinished_wav, rb.Audio(), "never completed"),
        (flac_of_length(good, 2**35), rb.Audio(), "past the limit"),
        (flac_of_length(good, 200), rb.Audio(), "ends after 100 of its 200"),
        (sound_file(tones(70_000), 1), rb.Audio(16_000), "past the limit"),
        (sound_file(tones(9, 3)), rb.Audio(mono=False, channels=2), "has 3 channels"),
    ]:
        with pytest.raises(rb.SchemaError, match=f"record 1, field 'audio'.*{words}"):
            opened([good, bad], field)[:]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_no_descriptor_is_left_open(files):
    before = len(list(Path("/proc/self/fd").iterdir()))
    for file in files * 5:
        decode_sounds(rb.Audio(), [file])
        with pytest.raises(rb.SchemaError):
            decode_sounds(rb.Audio(), [file, file[:9]])
    assert len(list(Path("/proc/self/fd").iterdir())) <= before


@pytest.mark.parametrize("suffix", [".arrow", ".tfrecord"])
def test_writing_keeps_files_and_samples(tmp_path, suffix):
    floats, path = tones(500, 2), tmp_path / f"a{suffix}"
    integers = (floats * 32768).astype(np.int16)
    (tmp_path / "x.mp3").write_bytes(mp3 := sound_file(floats, kind="mp3"))
    values = [floats, integers, (floats, 16_000), {"array": floats, "sampling_rate": 16_000}]
    values += [floats[:0], mp3, tmp_path / "x.mp3"]
    exact = rb.Audio(16_000, mono=False)
    fields = {"wav": exact, "flac": exact.replace(format="flac"), "list": rb.List(exact)}
    rb.write(path, [{"wav": each, "flac": each, "list": [each]} for each in values], fields)
    ds = rb.open(path)
    assert ds.schema == fields
    for row, expected in enumerate([floats, integers / 32768, floats, floats, floats[:0]]):
        np.testing.assert_array_equal(ds[row]["wav"], expected)
        np.testing.assert_array_equal(ds[row]["list"][0], expected)
        np.testing.assert_allclose(ds[row]["flac"], expected, atol=2**-22)
    rb.write(tmp_path / "copy.arrow", rb.open(path, {"wav": rb.Audio(8000)}))
    assert rb.open(tmp_path / "copy.arrow", {"wav": rb.Bytes()})[5:]["wav"] == [mp3, mp3]


@pytest.mark.parametrize(
    ("value", "field", "words"),
    [
        (tones(9), rb.Audio(), "no rate"),
        ((tones(9), 0.5), rb.Audio(), "whole number"),
        (tones(9, 2), rb.Audio(8000), "mono=False"),
        (tones(2000, 2).T, rb.Audio(8000, mono=False), "channels last"),
        (np.arange(9), rb.Audio(8000), "array of int64"),
        (np.array([0, 1.5]), rb.Audio(8000, format="flac"), "from -1 to 1"),
        ("cat.wav", rb.Audio(), "pathlib.Path"),
        (b"words", rb.Audio(), "expected a WAV"),
    ],
)
def test_writing_refuses_what_would_be_lost(tmp_path, value, field, words):
    with pytest.raises(rb.SchemaError, match=f"record 0, field 'x'.*{words}"):
        rb.write(tmp_path / "a.arrow", [{"x": value}], {"x": field})


def test_notation_and_options():
    for field in (rb.Audio(), rb.Audio(16e3), rb.List(rb.Audio(8000, False, channels=2))):
        assert parse_field(format_field(field)) == field == eval(repr(field))
    assert parse_field(" Audio( rate=16000, mono=False )") == rb.Audio(16_000, mono=False)
    for text in ("rate=0", "rate=16k", "rate", "mono=2", "channels=2", "format=mp3", "size=3"):
        with pytest.raises(rb.SchemaError):
            parse_field(f"audio({text})")


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.arrow", {}), ("a.arrow", {"compression": "zstd"}), ("a.tfrecord", {}), ("folder", {})],
)
def test_a_budget_takes_lengths_from_headers(tmp_path, files, name, options, monkeypatch):
    if name == "folder":
        (tmp_path / name).mkdir()
        for number, file in enumerate(files):
            (tmp_path / name / f"{number}.wav").write_bytes(file)
    else:
        rb.write(tmp_path / name, {"audio": files}, **options)
    ds = rb.open(tmp_path / name, {"audio": rb.Audio(16_000)})
    lengths = ds[:]["audio"].lengths
    with monkeypatch.context() as patch:
        patch.setattr(codecs, "decode", None)
        assert ds.source.lengths("audio", np.arange(len(ds))).tolist() == lengths.tolist()
    batches = list(rb.Loader(ds, rb.Budget("audio", 19_000), shuffle=True, pad=True))
    assert (
        all(batch["audio"].size <= 19_000 for batch in batches) and len(batches) == len(KINDS) // 3
    )
    assert sorted(np.concatenate([batch["audio_length"] for batch in batches])) == sorted(lengths)


def test_each_clip_can_report_its_own_rate(opened):
    ds = opened([sound_file(tones(9), rate) for rate in (8000, 44_100)], rb.Audio(report=True))
    assert ds[:]["audio/rate"].tolist() == [8000, 44_100]


def test_bad_sounds_can_be_skipped(tmp_path, files):
    rb.write(tmp_path / "a.arrow", {"audio": [files[0], files[4][:-99], files[5]]})
    with pytest.warns(UserWarning, match="record 1, field 'audio'"):
        assert len(rb.open(tmp_path / "a.arrow", {"audio": rb.Audio()}, on_corrupt="skip")) == 2
