"""What other people's features become, with and without declarations."""

import numpy as np
import pytest
from support import assert_records, assert_same, example, write_payloads

import ragbag as rb


@pytest.fixture
def file(tmp_path):
    return lambda *payloads, name="data": write_payloads(tmp_path / name, payloads)


def test_inference_looks_at_every_record_of_every_file(file):
    usual = {
        "one": [1],
        "three": [1.0, 2.0, 3.0],
        "late": [1],
        "absent": [1],
        "blob": b"a",
        "some": b"a",
        "null": None,
    }
    odd = usual | {"late": [1, 2], "some": None}
    del odd["absent"]
    dataset = rb.open(
        [file(example(usual)), file(*[example(usual)] * 500, example(odd), name="more")]
    )
    assert dataset.schema == {
        "one": rb.Tensor("int64"),
        "three": rb.Tensor("float32", (3,)),
        "late": rb.Tensor("int64", (None,)),
        "absent": rb.Tensor("int64", (None,)),
        "blob": rb.Bytes(),
        "some": rb.List(rb.Bytes()),
        "null": rb.List(rb.Bytes()),
    }
    assert (dataset[-1]["absent"].shape, dataset[-1]["some"]) == ((0,), [])


def test_a_feature_that_changes_kind_is_named_and_can_be_left_out(file):
    path = file(example({"x": [1], "y": [1]}), example({"x": [1.0], "y": [2]}))
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*float.*int64.*record 0"):
        rb.open(path)
    assert rb.open(path, ["y"])[1]["y"] == 2


def test_defaults_fill_absent_kindless_and_empty_features(file):
    path = file(example({"x": [5]}), example({}), example({"x": None}), example({"x": []}))
    assert rb.open(path, {"x": rb.Tensor("int8", default=-1)})[:]["x"].tolist() == [5, -1, -1, -1]
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*default="):
        rb.open(path, {"x": rb.Tensor("int64")})[:]


def test_flat_lists_take_a_declared_shape(file):
    path = file(example({"x": [1, 2, 3, 4]}), example({"x": [5, 6, 7]}))
    dataset = rb.open(path, {"x": rb.Tensor("int32", (None, 2))})
    assert_same(dataset[0]["x"], np.array([[1, 2], [3, 4]], "int32"))
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*3 int64 values"):
        dataset[1]
    with pytest.raises(rb.SchemaError, match="shape_name"):
        rb.open(path, {"x": rb.Tensor("int64", (None, None))})


def test_a_shape_feature_fixes_the_axes_that_never_differ(file):
    arrays = [np.ones(shape, "float16") for shape in [(2, 3, 1), (2, 0, 4), (2, 5, 2)]]
    payloads = [example({"x": array.tobytes(), "shape": list(array.shape)}) for array in arrays]
    fields = {"x": rb.Tensor("float16", "shape")}
    dataset = rb.open(file(*payloads), fields)
    assert dataset.schema == {"x": rb.Tensor("float16", (2, None, None))}
    assert_records(dataset, [{"x": array} for array in arrays])
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x': found 2 bytes"):
        rb.open(file(payloads[0], example({"x": b"ab", "shape": [2, 2, 2]})), fields)[1]


def test_several_raw_tensors_in_one_bytes_list(file):
    rows = np.arange(12, dtype="int16").reshape(4, 3)
    path = file(*(example({"x": [row.tobytes() for row in rows[:n]] or None}) for n in (4, 1, 0)))
    assert_same(
        list(rb.open(path, {"x": rb.Tensor("int16", (None, 3))})[:]["x"]),
        [rows, rows[:1], rows[:0]],
    )
    assert_same(rb.open(path, {"x": rb.List(rb.Tensor("int16", (None,)))})[0]["x"], list(rows))
    with pytest.raises(rb.SchemaError, match="expected one value, found 4"):
        rb.open(path, {"x": rb.Bytes()})


def test_feature_lists_keep_every_step(file):
    path = file(
        example(
            {"n": [7]},
            {
                "n": [[1], [2]],
                "pairs": [[1.0, 2.0]],
                "uneven": [[1], None, [2, 3]],
                "words": [[b"a", b"b"]],
            },
        ),
        example({"n": [8]}, {"n": [], "uneven": [[]]}),
    )
    dataset = rb.open(path)
    ints = lambda *values: np.array(values, "int64")  # noqa: E731
    assert_records(
        dataset,
        [
            {
                "n": np.int64(7),
                "n/steps": ints(1, 2),
                "pairs": np.array([[1, 2]], "float32"),
                "uneven": [ints(1), ints(), ints(2, 3)],
                "words": [[b"a", b"b"]],
            },
            {
                "n": np.int64(8),
                "n/steps": ints(),
                "pairs": np.empty((0, 2), "float32"),
                "uneven": [ints()],
                "words": [],
            },
        ],
    )
    assert dataset[:]["uneven"].lengths.tolist() == [3, 1]
    with pytest.raises(rb.SchemaError, match=r"record 0, field 'uneven'.*rb.List"):
        rb.open(path, {"uneven": rb.Tensor("int64", (None, None))})


def test_tensorflow_reads_the_feature_lists_that_ragbag_writes(tf, tmp_path):
    fields = {
        "x": rb.Tensor("int64"),
        "x/steps": rb.Tensor("float32", (None, 2), steps=True),
        "fixed": rb.Tensor("float16", (2, 3), steps=True),
        "grid": rb.Tensor("int8", (None, None, None), steps=True),
        "uneven": rb.List(rb.Tensor("int64", (None,)), steps=True),
    }
    record = {
        "x": np.int64(1),
        "x/steps": np.ones((3, 2), "float32"),
        "fixed": np.ones((2, 3), "float16"),
        "grid": np.ones((2, 3, 4), "int8"),
        "uneven": [np.arange(0), np.arange(2)],
    }
    rb.write(tmp_path / "data.tfrecord", [record] * 2, fields)
    assert_records(rb.open(tmp_path / "data.tfrecord"), [record] * 2)
    (records,) = tf.data.TFRecordDataset(str(tmp_path / "data.tfrecord")).batch(2)
    lists = {
        "x": tf.io.FixedLenSequenceFeature([2], tf.float32),
        "uneven": tf.io.RaggedFeature(tf.int64),
    }
    context, steps, _ = tf.io.parse_sequence_example(
        records, {"x": tf.io.FixedLenFeature((), tf.int64)}, lists
    )
    assert (context["x"].numpy().tolist(), steps["x"].shape) == ([1, 1], (2, 3, 2))
    assert steps["uneven"].to_list() == [[[], [0, 1]]] * 2


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "float16",
        "bfloat16",
        "float64",
        "int8",
        "uint8",
        "uint16",
        "int32",
        "int64",
        "uint64",
        "bool",
        "complex64",
        "complex128",
        "float8_e5m2",
        "float8_e4m3fn",
    ],
)
def test_serialized_tensors(tf, file, dtype):
    arrays = [
        np.arange(-1, a * b - 1).astype(dtype).reshape(a, b) for a, b in [(2, 3), (0, 2), (1, 1)]
    ]
    if dtype.startswith("float8"):  # which serialize_tensor does not take
        payloads = [tf.make_tensor_proto(array).SerializeToString() for array in arrays]
    else:
        payloads = [tf.io.serialize_tensor(array).numpy() for array in arrays]
    assert_records(rb.open(file(*payloads)), [{"tensor": array} for array in arrays])
    path = file(*(example({"x": payload}) for payload in payloads), name="features")
    assert rb.open(path).schema == {"x": rb.Bytes()}
    assert_records(
        rb.open(path, {"x": rb.Tensor(dtype, (None, None))}), [{"x": array} for array in arrays]
    )
    # For one value, TensorFlow lists it in a field for its type, and it may stand for many.
    listed = tf.make_tensor_proto(arrays[2], shape=(2, 2))
    assert_same(rb.open(file(listed.SerializeToString()))[0]["tensor"], tf.make_ndarray(listed))


def test_serialized_strings(tf, file):
    payload = tf.io.serialize_tensor(["a", "", "é"]).numpy()
    assert rb.open(file(payload))[0]["tensor"] == [b"a", b"", "é".encode()]
    assert rb.open(file(example({"x": payload})), {"x": rb.List(rb.Text())})[0]["x"] == [
        "a",
        "",
        "é",
    ]


def test_the_schema_survives_cat_and_resharding(tf, tmp_path):
    records = [{"x": np.ones(shape, "bfloat16"), "t": "é"} for shape in [(2, 3), (4, 1), (0, 1)]]
    parts = [tmp_path / f"{n}.tfrecord" for n in range(3)]
    for path, record in zip(parts, records, strict=True):
        rb.write(path, [record])
    (tmp_path / "joined").write_bytes(b"".join(path.read_bytes() for path in parts))
    assert_records(rb.open(tmp_path / "joined"), records)
    edited = [tf.train.Example.FromString(p) for p in rb.open(parts, raw=True)[::-1]["record"]]
    for message in edited:
        message.features.feature["added"].int64_list.value.append(1)
    path = write_payloads(tmp_path / "edited", [message.SerializeToString() for message in edited])
    assert_records(rb.open(path), [record | {"added": np.int64(1)} for record in records[::-1]])


def test_byte_counts_are_checked_against_each_records_own_tag(file):
    tagged = lambda size, data: example({"x": data, "__ragbag__": b'1{"x":"int8[%d]"}' % size})  # noqa: E731
    dataset = rb.open(file(tagged(2, b"ab"), tagged(3, b"abcd"), example({"x": b"ab"})))
    assert dataset[0]["x"].tolist() == [97, 98]
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x': found 4 bytes"):
        dataset[1]
    with pytest.raises(rb.SchemaError, match=r"record 2, field 'x'.*Declare"):
        dataset[2]


@pytest.mark.parametrize(
    ("tag", "message"),
    [(b"2{}", "newer ragbag"), (b'1{"x":"nonsense"}', "raw=True"), (b"", "raw=True")],
)
def test_tags_that_cannot_be_read(file, tag, message):
    with pytest.raises(rb.Error, match=message):
        rb.open(file(example({"x": [1], "__ragbag__": tag})))


def test_without_a_tag_raw_bytes_are_bytes(tmp_path):
    rb.write(tmp_path / "data.tfrecord", [{"x": np.ones(2, "float16")}], describe=False)
    assert b"ragbag" not in (tmp_path / "data.tfrecord").read_bytes()
    assert rb.open(tmp_path / "data.tfrecord").schema == {"x": rb.Bytes()}


def test_too_many_features_are_refused(file):
    with pytest.raises(rb.Error, match="limit of 65536"):
        rb.open(file(example({f"{n:x}": None for n in range(140_000)})))


def test_files_whose_short_lists_vary_in_length(file):
    first = file(example({"x": [1]}), example({"x": [1, 2]}), name="first")
    second = file(example({"x": [1, 2]}), name="second")
    assert rb.open([second, first, first]).schema == {"x": rb.Tensor("int64", (None,))}


def test_a_tensor_whose_values_are_not_its_own_or_are_a_bomb_is_refused(tf, file):
    misplaced = tf.make_tensor_proto(0, "int16")
    misplaced.ClearField("int_val")
    misplaced.float_val.append(1.5)
    for proto in (misplaced, tf.make_tensor_proto(1.0, shape=(10**10,))):
        with pytest.raises(rb.SchemaError, match="raw=True"):
            rb.open(file(proto.SerializeToString()))


def test_an_odd_value_among_serialized_tensors_is_an_error_in_its_own_record(tf, file):
    values = [np.arange(2, dtype=dtype) for dtype in ("int16", "int16", "int32")]
    payloads = [*(tf.io.serialize_tensor(value).numpy() for value in values), b"", b"junk"]
    path = file(*(example({"x": payload}) for payload in payloads))
    dataset = rb.open(path, {"x": rb.Tensor("int16", (None,))})
    assert_same(dataset[1]["x"], values[1])
    for record, problem in ((2, "int32"), (3, "missing"), (4, "well-formed")):
        with pytest.raises(rb.SchemaError, match=f"record {record}, field 'x'.*{problem}"):
            dataset[record]


def test_only_bytes_leaves_a_serialized_tensor_wrapped(tf, file):
    mask, text = (tf.io.serialize_tensor(value).numpy() for value in ([True, False], "hi"))
    path = file(example({"mask": mask, "text": text}))
    record = rb.open(path, {"mask": rb.Tensor("uint8", (None,)), "text": rb.Text()})[0]
    assert (record["mask"].tolist(), record["text"]) == ([1, 0], "hi")
    assert rb.open(path)[0] == {"mask": mask, "text": text}
    with pytest.raises(rb.SchemaError, match=r"stored as rb.Tensor\('bool'"):
        rb.open(path, {"mask": rb.Tensor("float32", (None,))})


def test_a_scalar_is_not_taken_for_what_other_files_hold(tmp_path):
    for name, value in (("a.tfrecord", [1]), ("b.tfrecord", 5)):
        rb.write(tmp_path / name, [{"x": value}])
    with pytest.raises(rb.SchemaError, match=r"b.tfrecord', record 0, field 'x'"):
        rb.open(tmp_path)[1]


def test_without_a_tag_declaring_the_dtype_is_enough(tmp_path):
    records = [{"x": np.ones(shape, "float16")} for shape in [(2, 3), (1, 0)]]
    rb.write(tmp_path / "data.tfrecord", records, describe=False)
    assert_records(rb.open(tmp_path, {"x": rb.Tensor("float16", (None, None))}), records)


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
@pytest.mark.parametrize(
    ("dtypes", "widest"),
    [
        (["int32", "int64", "int32"], "int64"),
        (["float32", "float16", "bfloat16"], "float32"),
        (["int64", "float32", "uint8"], "float64"),
        (["bool", "int8", "uint8"], "int16"),
    ],
)
def test_files_whose_dtypes_differ_are_widened(tmp_path, shape, dtypes, widest):
    values = [np.full(shape, 1 + n, dtype) for n, dtype in enumerate(dtypes)]
    for n, value in enumerate(values):
        rb.write(tmp_path / f"{n}.tfrecord", [{"x": value, "text": str(n)}])
    assert_same(rb.open(tmp_path)[[2, 0, 1]]["x"], np.array(values, widest)[[2, 0, 1]])
    assert rb.open(tmp_path)[:]["text"] == ["0", "1", "2"]
    declared = rb.open(tmp_path, {"x": rb.Tensor("float16", shape)})
    assert_same(declared[:]["x"], np.array(values, "float16"))


def test_int64_lists_beside_float_lists_are_widened_exactly(file):
    paths = [
        file(example({"x": [1, 2], "n": [1]}), example({"x": [2**60 + 1], "n": [2]}), name="a"),
        file(example({"x": [0.5, 1.5, 2.5], "n": [3]}), name="b"),
        file(example({"n": [4]}), name="c"),
    ]
    dataset = rb.open(paths)
    assert dataset.schema == {"x": rb.Tensor("float64", (None,)), "n": rb.Tensor("int64")}
    batch = next(iter(rb.Loader(dataset.select([2, 3, 0]), 3, pad=True)))
    assert batch["x"].tolist() == [[0.5, 1.5, 2.5], [0, 0, 0], [1, 2, 0]]
    with pytest.raises(rb.SchemaError, match=r"record 1, field 'x'.*does not fit float64"):
        dataset[1]
    with pytest.raises(rb.SchemaError, match=r"field 'x'"):
        rb.open([*paths, file(example({"x": b"text"}), name="d")])
