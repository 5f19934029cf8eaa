"""Choosing, renaming, filtering and zipping, and that fields nobody uses are left unread."""

import copy
import io
import json
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

import ragbag as rb
from ragbag.reader.file_list import FileList

COUNT = 40
CLASSES = {"class_names": {"label": ["a"] * COUNT}}


def jpeg(number):
    pixels = np.random.default_rng(number).integers(0, 255, (16, 24, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def record(number):
    return {"x": np.arange(number % 7 + 1, dtype=np.int16), "label": number, "text": f"t{number}"}


@pytest.fixture(params=["arrow", "tfrecord", "parquet"])
def ds(request, tmp_path):
    path = tmp_path / f"a.{request.param}"
    rb.write(path, map(record, range(COUNT)))
    return rb.open(path)


@pytest.fixture
def pictures(tmp_path):
    records = [{"image": jpeg(n), "label": n} for n in range(COUNT)]
    rb.write(tmp_path / "p.arrow", records, {"image": rb.Image(), "label": None}, metadata=CLASSES)
    return rb.open(tmp_path / "p.arrow")


@pytest.fixture
def undecodable(tmp_path):
    """Any attempt to decode its pictures fails, but for the first, which opening tries."""
    records = [{"image": b"no picture" if n else jpeg(0), "label": n} for n in range(COUNT)]
    rb.write(tmp_path / "u.arrow", records)
    ds = rb.open(tmp_path / "u.arrow", {"image": rb.Image(), "label": None})
    with pytest.raises(rb.Error):
        ds[:]
    return ds


def labels(ds, name="label", **options):
    return [int(n) for batch in rb.Loader(ds, 8, **options) for n in batch[name]]


def test_a_name_gives_a_column_and_names_give_a_view(ds):
    assert ds["label"].tolist() == list(range(COUNT))
    assert ds["text"][3] == "t3" and ds["x"][3].tolist() == [0, 1, 2, 3]
    view = ds[["text", "x"]]
    assert list(view.schema) == list(view[0]) == list(view[:3]) == ["text", "x"]
    with pytest.raises(rb.SchemaError, match=r"'lable'.*no such field"):
        ds["lable"]
    with pytest.raises(rb.SchemaError, match="two fields"):
        ds[["x", "x"]]


def test_renamed_fields_keep_their_place_classes_padding_and_lengths(ds, pictures):
    assert list(pictures.rename({"label": "y"}).metadata["class_names"]) == ["y"]
    view = ds.rename({"x": "label", "label": "x"})
    assert list(view.schema) == ["label", "x", "text"]
    for pad in (True, {"label": rb.Pad(fill=0)}):
        batch = next(iter(rb.Loader(view, 4, pad=pad)))
        assert list(batch) == ["label", "label_length", "x", "text"]
        assert batch["label_length"].tolist() == [1, 2, 3, 4]
    batches = list(rb.Loader(view, rb.Budget("label", 20), shuffle=True))
    assert sorted(n for batch in batches for n in batch["x"]) == list(range(COUNT))
    assert view[["x"]].rename({"x": "y"})["y"].tolist() == list(range(COUNT))


def test_renaming_frees_a_name_that_padding_needs(ds):
    crowded = ds.rename({"label": "x_length"})
    with pytest.raises(rb.SchemaError, match="already a field"):
        next(iter(rb.Loader(crowded, 4, pad=True)))
    batch = next(iter(rb.Loader(crowded.rename({"x_length": "n"}), 4, pad=True)))
    assert (batch["n"].tolist(), batch["x_length"].tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])


@pytest.mark.parametrize("names", [{"y": "z"}, {"x": "label"}, {"x": 3}, ["x"]])
def test_a_bad_renaming_is_refused(ds, names):
    with pytest.raises(rb.Error):
        ds.rename(names)


def test_filter_keeps_what_the_mask_says(ds):
    wanted = [n for n in range(COUNT) if n % 7 > 3]
    assert labels(ds.filter(lambda batch: batch["x"].lengths > 4)) == wanted
    assert labels(ds.filter(lambda record: len(record["x"]) > 4, batched=False)) == wanted
    assert labels(ds.filter(lambda batch: [t.endswith("9") for t in batch["text"]])) == [
        9,
        19,
        29,
        39,
    ]
    nothing = ds.filter(lambda batch: batch["label"] < 0)
    assert len(nothing) == len(nothing["label"]) == len(nothing.filter(bool)) == 0


@pytest.mark.parametrize(
    "function",
    [
        *(lambda b: b["label"], lambda b: True, lambda b: None, lambda b: [True], lambda b: b),
        lambda b: np.ma.masked_equal(b["label"], 1) > 0,
    ],
)
def test_a_filter_must_give_a_mask(ds, function):
    with pytest.raises(rb.SchemaError, match="True or False"):
        ds.filter(function)


def test_a_mask_in_place_of_a_function_is_sent_to_select(ds):
    with pytest.raises(rb.Error, match=r"not a ndarray.*ds.select"):
        ds.filter(ds["label"] > 3)


def test_a_filter_of_pictures_sees_them_once_and_in_order(pictures, monkeypatch):
    monkeypatch.setattr("ragbag.dataset.filtering.BATCH_BYTES", 4000)
    seen = []

    def is_bright(record):
        seen.append(record["label"])
        return record["image"].mean() > 127

    wanted = [n for n, image in enumerate(pictures["image"]) if image.mean() > 127]
    assert labels(pictures.filter(is_bright, batched=False)) == wanted
    assert seen == list(range(COUNT)) and 0 < len(wanted) < COUNT


def test_a_filter_may_not_look_at_what_is_drawn_anew_in_each_epoch(ds):
    noisy = ds.map(lambda batch, rng: batch | {"u": rng.random(len(batch["label"]))}, random=True)
    assert len(noisy.filter(lambda batch: batch["label"] < 9)) == 9
    with pytest.raises(rb.SchemaError, match="drawn anew"):
        noisy.filter(lambda batch: batch["u"] < 0.5)


def test_empty_lists_take_the_form_of_the_others(ds):
    def lists(record):
        return {"words": ["a"] * (record["label"] % 2), "reals": [0.5] * (record["label"] % 2)}

    batch = ds.map(lists, batched=False)[[0, 2]]
    assert batch["words"] == [[], []] and batch["reals"].dtype == np.float64


def test_zip_joins_fields_and_pads_each_side(ds, pictures):
    both = rb.zip(
        [ds, pictures[["image"]], ds[["x"]].rename({"x": "y"}).select(slice(None, None, -1))]
    )
    assert list(both.schema) == ["x", "label", "text", "image", "y"]
    assert np.array_equal(both[5]["image"], pictures[5]["image"])
    batch = next(iter(rb.Loader(both, 2, pad={"y": True})))
    assert batch["y_length"].tolist() == [5, 4] and isinstance(batch["x"], rb.Ragged)
    assert labels(pickle.loads(pickle.dumps(both)), shuffle=True) == labels(ds, shuffle=True)
    assert sum(map(len, both.split([0.5, 0.5]))) == COUNT
    with pytest.raises(rb.SchemaError, match=r"'label'.*both"):
        rb.zip([ds, pictures])
    with pytest.raises(rb.Error, match="one length"):
        rb.zip([ds, pictures[["image"]].select(range(3))])


def test_random_maps_on_two_sides_draw_different_numbers(ds):
    noise = ds.map(lambda batch, rng: {"a": rng.random(len(batch["label"]))}, random=True)
    both = rb.zip([noise, noise.rename({"a": "b"})])
    batch = next(iter(rb.Loader(both, 8)))
    assert not np.array_equal(batch["a"], batch["b"])
    assert np.array_equal(next(iter(rb.Loader(both[["b"]], 8)))["b"], batch["b"])


def test_a_loader_resumes_over_views_of_every_kind(ds, pictures):
    def make():
        view = rb.zip([ds.rename({"x": "y"}), pictures[["image"]]]).filter(lambda b: b["label"] > 4)
        view = view.map(lambda r: r | {"n": len(r["y"])}, batched=False)[["label", "n", "y"]]
        return rb.Loader(rb.mix([view, view], [1, 2]), rb.Budget("y", 24), shuffle=True, seed=3)

    whole, first = [batch["label"].tolist() for batch in make()], make()
    next(iter(first))
    (second := make()).load_state_dict(first.state_dict())
    assert [batch["label"].tolist() for batch in second] == whole[1:]


def add(batch):
    return batch | {"twice": 2 * batch["label"]}


def add_in_place(batch):
    batch["twice"] = 2 * batch.get("label")
    return batch


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds.map(lambda batch: {"twice": 2 * batch["label"]}),
        lambda ds: ds.map(add)[["twice"]],
        lambda ds: ds.map(add_in_place, batched=False)[["twice"]],
        lambda ds: ds.map(add).select(range(COUNT)).map(lambda batch: {"twice": batch["twice"]}),
        lambda ds: ds.map(add).rename({"image": "i"}).filter(lambda b: b["twice"] >= 0)[["twice"]],
        lambda ds: rb.concat([ds.map(add).select(part) for part in (range(9), range(9, COUNT))])[
            ["twice"]
        ],
        lambda ds: rb.zip([ds[["image"]], ds[["label"]].map(add)]).map(add)[["twice"]],
        lambda ds: ds.filter(lambda record: record["label"] >= 0, batched=False)[["label"]].map(
            add
        ),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_field_that_nothing_uses_is_not_decoded(undecodable, view, workers):
    assert labels(view(undecodable), "twice", workers=workers) == list(range(0, 2 * COUNT, 2))


@pytest.mark.parametrize("suffix", ["arrow", "tfrecord"])
def test_a_map_opens_its_files_again_only_once(tmp_path, suffix, monkeypatch):
    rb.write(tmp_path / f"a.{suffix}", {name: np.arange(COUNT) for name in "abcde"})
    ds, opened, open_files = rb.open(tmp_path / f"a.{suffix}"), [], FileList.__init__
    monkeypatch.setattr(FileList, "__init__", lambda *given: opened.append(open_files(*given)))
    total = ds.map(lambda batch: {"label": batch["e"] + batch["a"] + batch["c"]})
    assert labels(total, threads=4) == list(range(0, 3 * COUNT, 3))
    assert len(opened) == 1


def test_a_field_that_nothing_uses_is_not_read(tmp_path):
    path = tmp_path / "a.arrow"
    rb.write(path, {"big": np.full((COUNT, 9000), 77, np.uint8), "label": np.arange(COUNT)})
    path.write_bytes(path.read_bytes().replace(b"M" * 9000, b"N" * 9000))
    ds = rb.open(path)
    assert len(ds.filter(lambda batch: batch["label"] > 9)["label"]) == COUNT - 10
    with pytest.raises(rb.CorruptFileError):
        ds.map(add)[:]


@pytest.mark.parametrize(
    "use",
    [
        dict,
        copy.copy,
        copy.deepcopy,
        lambda batch: {**batch},
        lambda batch: {} | batch,
        lambda batch: dict(batch.items()),
        lambda batch: dict(zip(batch, batch.values(), strict=True)),
        lambda batch: (lambda **fields: fields)(**batch),
        lambda batch: {name: batch.pop(name) for name in list(batch)},
        lambda batch: pa.table(batch).to_pydict(),
        lambda batch: json.loads(json.dumps(batch, default=np.ndarray.tolist)),
        lambda batch: {name: column[:] for name, column in dict.items(batch)},  # as C code would
    ],
)
def test_a_function_may_use_its_batch_as_any_dict(ds, use):
    batch = ds[["label", "text"]].map(use)[2:4]
    assert {name: list(column) for name, column in batch.items()} == {
        "label": [2, 3],
        "text": ["t2", "t3"],
    }


@pytest.mark.parametrize("library", ["jax.tree_util", "torch.utils._pytree"])
def test_a_batch_is_a_tree_to_libraries_that_know_only_plain_dicts(ds, library):
    tree_map = pytest.importorskip(library).tree_map

    def negate(value):
        return -value if isinstance(value, np.ndarray) else value

    assert ds[["label", "text"]].map(lambda b: tree_map(negate, b))[3]["label"] == -3


def test_a_transform_decodes_only_what_it_uses(undecodable, tmp_path):
    rb.write(tmp_path / "b.arrow", undecodable, transform=lambda b: {"n": b["label"][::2]})
    assert len(rb.open(tmp_path / "b.arrow")) == COUNT // 2


def test_a_function_is_called_once_for_a_batch_whatever_the_next_one_asks_for(ds):
    def draw(batch):
        numbers = np.random.default_rng().random(len(batch["label"]))
        return batch | {"a": numbers, "b": numbers.copy()}

    batch = ds.map(draw).map(lambda b: {"same": b["a"] == b["b"], "text": b["text"]})[:]
    assert batch["same"].all()


def test_results_for_records_become_the_columns_that_a_batch_would_have(ds):
    def change(record):
        size = len(record["x"])
        return record | {
            "fixed": np.full((2, 3), record["label"]),
            "longer": np.repeat(record["x"], 2),
            "ids": [1] * (size - 1),
            "half": size / 2,
            "words": record["text"].split("t"),
            "y": record["x"],
        }

    view = ds.map(change, batched=False)
    for rows in ([0], [0, 7], [1, 2, 3], []):
        batch = view[rows]
        assert batch["fixed"].shape == (len(rows), 2, 3) and batch["half"].dtype == np.float64
        assert batch["longer"].lengths.tolist() == [2 * (n % 7 + 1) for n in rows]
        assert batch["ids"].field == rb.Tensor("int64", (None,))
        assert batch["words"] == [["", str(n)] for n in rows]
        assert batch["y"].field == batch["x"].field == ds.schema["x"]
    assert view.schema["fixed"] == rb.Tensor("int64", (2, 3))


@pytest.mark.parametrize("batched", [True, False])
def test_a_tokenizers_lists_stay_lists_for_the_next_map_and_can_be_packed_and_cut(ds, batched):
    def tokenize(each):
        return {"ids": [[7] * len(t) for t in each["text"]] if batched else [7] * len(each["text"])}

    tokens = ds.map(tokenize, batched=batched)
    ended = tokens.map(lambda record: {"ids": record["ids"] + [0]}, batched=False)
    assert ended[0]["ids"].tolist() == [7, 7, 0]
    assert isinstance(tokens.map(dict)["ids"], list if batched else rb.Ragged)
    assert tokens.windows("ids", 4, separator=0)[0]["ids"].tolist() == [7, 7, 0, 7]
    for size, pad in [(rb.Pack("ids", 6), False), (rb.Budget("ids", 6), True), (3, {"ids": True})]:
        assert next(iter(rb.Loader(tokens, size, pad=pad)))["ids"].sum() == 7 * 6


def test_a_record_keeps_its_own_unread_fields_wherever_it_goes(ds):
    def lag(record, kept=[]):  # noqa: B006
        kept.append(record)
        before = kept[-2] if record["label"] else record
        return record | before if record["label"] % 2 else before

    assert ds.map(lag, batched=False)[:4]["text"] == ["t0", "t0", "t1", "t2"]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_column_of_a_frame_becomes_an_array_in_its_own_order(ds, library):
    module = pytest.importorskip(library)

    def column(values):
        if library == "pandas":
            return module.Series(values, index=range(len(values))[::-1])
        return module.array(values) if library == "pyarrow" else module.Series(values)

    view = ds.map(lambda batch: {name: column(batch[name]) for name in ("label", "text")})
    batch = rb.concat([view, view])[[COUNT + 1, 2, 3]]
    assert (batch["label"].tolist(), batch["text"]) == ([1, 2, 3], ["t1", "t2", "t3"])


@pytest.mark.parametrize("batched", [True, False])
def test_a_map_of_no_records_joins_others(ds, batched):
    parts = [
        each.map(lambda r: {"t": r["text"][:]}, batched=batched) for each in (ds.select([]), ds)
    ]
    assert rb.concat(parts)["t"] == ds["text"]


def test_a_function_of_records_must_give_like_dicts(ds):
    with pytest.raises(rb.SchemaError, match="as a dict, not NoneType"):
        ds.map(lambda record: None, batched=False)[0]
    with pytest.raises(rb.SchemaError, match=r"record 3.*'b'.*only some"):
        ds.map(lambda r: {"a": 1} | ({"b": 1} if r["label"] == 3 else {}), batched=False)[:]


@pytest.mark.parametrize(
    "view",
    [
        lambda ds: ds.map(add),
        lambda ds: ds.map(add, batched=False),
        lambda ds: ds.map(lambda batch: {**batch, "n": np.zeros(len(batch["image"]))}),
        lambda ds: ds.map(lambda r: r | {"mean": r["image"].mean()}, batched=False),
        lambda ds: ds.map(add).filter(lambda b: b["twice"] >= 0).map(lambda b: dict(b)),
        lambda ds: ds.rename({"image": "old"}).map(lambda batch: {"image": batch["old"]}),
        lambda ds: rb.concat([ds.select(range(5)).map(add), ds.select(range(5, COUNT)).map(add)]),
        lambda ds: rb.zip([ds[["image"]], ds[["label"]].map(add)]).map(add),
    ],
)
def test_a_picture_that_a_map_leaves_alone_is_written_as_it_was_stored(pictures, view, tmp_path):
    rb.write(tmp_path / "b.arrow", view(pictures))
    assert rb.open(tmp_path / "b.arrow").schema["image"] == rb.Image()
    assert rb.open(tmp_path / "b.arrow", {"image": rb.Bytes()})["image"] == list(
        map(jpeg, range(COUNT))
    )


@pytest.mark.parametrize("first", [0, 20])
@pytest.mark.parametrize("batched", [True, False])
def test_a_picture_that_a_map_writes_into_is_written_as_changed(pictures, first, batched, tmp_path):
    def blacken(record):
        record["image"][:4] *= int(record["label"] < first)
        return record

    def blacken_all(batch):
        for image, label in zip(batch["image"], batch["label"], strict=True):
            blacken({"image": image, "label": label})
        return batch

    view = pictures.map(blacken_all if batched else blacken, batched=batched).map(add)
    rb.write(tmp_path / "b.arrow", view)
    written = rb.open(tmp_path / "b.arrow")["image"]
    assert all(map(np.array_equal, written, view["image"])) and not written[30][:4].any()


@pytest.mark.parametrize("how", ["plain", "map", "transform"])
def test_a_picture_that_is_declared_as_a_tensor_is_written_as_pixels(pictures, how, tmp_path):
    fields = {"image": rb.Tensor("uint8", (None, None, 3)), "label": None}
    data, transform = (
        pictures.map(dict) if how == "map" else pictures,
        dict if how == "transform" else None,
    )
    rb.write(tmp_path / "b.arrow", data, fields, transform=transform)
    assert all(map(np.array_equal, rb.open(tmp_path / "b.arrow")["image"], pictures["image"]))


def test_a_map_that_changes_pictures_joins_one_that_does_not(pictures, tmp_path):
    dark = pictures.map(lambda b: b | {"image": b["image"].with_values(b["image"].values // 2)})
    both = rb.concat([pictures.map(dict), dark])
    rb.write(tmp_path / "b.arrow", both)
    assert all(map(np.array_equal, rb.open(tmp_path / "b.arrow")["image"], both["image"]))


def test_a_notebook_shows_text_as_text(tmp_path, undecodable):
    rb.write(tmp_path / "a.arrow", [{"<b>": "<script>alert(1)</script>", "x": np.arange(99)}] * 9)
    page = rb.open(tmp_path / "a.arrow")._repr_html_()
    assert "<script" not in page and "<b>" not in page
    assert page.count("&lt;script&gt;") == 5 and "9 records" in page and "[0 1 2 " in page
    assert "cannot be read" in undecodable._repr_html_()
