"""The three troubles that ragbag began with, against TensorFlow and torch themselves."""

import csv

import numpy as np
import pytest
from support import assert_same

import ragbag as rb

GB1 = "MTYKLILNGKTLKGETTTEAVDAATAEKVFKQYANDNGVDGEWTYDDATKTFTVTE"
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


def write_with_tensorflow(tf, path, records):
    def feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=value))

    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            features = tf.train.Features(feature={k: feature(v) for k, v in record.items()})
            writer.write(tf.train.Example(features=features).SerializeToString())


def test_protein_arrays_reach_a_dataloader(shared, tf, torch, tmp_path):
    tokens, labels = [], []
    with (shared / "tfrecord/profit/fitness570.csv").open() as table:
        for row in csv.DictReader(table):
            residues = list(GB1)
            for site, residue in zip((39, 40, 41, 54), row["Variants"], strict=True):
                residues[site - 1] = residue
            tokens.append([AMINO_ACIDS.index(residue) for residue in residues])
            labels.append([float(row["Fitness"])])
    tokens, labels = np.array(tokens, "float32"), np.array(labels, "float32")
    theirs, ours = tmp_path / "gb1.tfrecords", tmp_path / "ours.tfrecord"
    write_with_tensorflow(
        tf,
        theirs,
        (
            {"arr_0": x.tobytes(), "shape_0": [56], "arr_1": y.tobytes(), "shape_1": [1]}
            for x, y in zip(tokens, labels, strict=True)
        ),
    )
    fields = {"arr_0": rb.Tensor("float32", "shape_0"), "arr_1": rb.Tensor("float32", "shape_1")}
    rb.write(ours, ({"arr_0": x, "arr_1": y} for x, y in zip(tokens, labels, strict=True)))

    for dataset in (rb.open(theirs, fields=fields), rb.open(ours)):
        batches = list(torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=2))
        shapes = [[list(value.shape) for value in batch.values()] for batch in batches]
        assert shapes == [[[64, 56], [64, 1]]] * 8 + [[[58, 56], [58, 1]]]
        assert_same(torch.cat([batch["arr_0"] for batch in batches]).numpy(), tokens)
        assert_same(torch.cat([batch["arr_1"] for batch in batches]).numpy(), labels)

    message = (
        r"gb1.tfrecords', record 0, field 'arr_0': found 224 bytes.*fit: int32, uint32, float32"
    )
    with pytest.raises(rb.SchemaError, match=message):
        rb.open(theirs, fields={"arr_0": rb.Tensor("float64", "shape_0")})


@pytest.mark.parametrize("name", ["data.tfrecord", "data.arrow"])
def test_variable_lengths_are_neither_cut_nor_filled(torch, tmp_path, name):
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.array([[0, 1, 2], [3, 4]][index % 2], np.uint8)

    rb.write(tmp_path / name, Endless(), fields={"bytes": rb.Tensor("uint8", (None,))})
    dataset = rb.open(tmp_path / name)
    assert_same([record["bytes"] for record in dataset], [Endless()[0], Endless()[1]])
    (batch,) = rb.Loader(dataset, 2, pad=True)
    assert batch["bytes"].tolist() == [[0, 1, 2], [3, 4, 0]]
    assert batch["bytes_length"].tolist() == [3, 2]


@pytest.mark.parametrize("name", ["data.tfrecord", "data.arrow"])
def test_genotypes_with_positions_that_torch_can_index_by(torch, tmp_path, name):
    records = [
        {"genotypes": np.ones((2, n), np.int8), "positions": np.arange(n, dtype=np.uintp)}
        for n in (3, 0, 5)
    ]
    rb.write(tmp_path / name, records)
    assert_same([dict(record) for record in rb.open(tmp_path / name)], records)
    dataset = rb.open(
        tmp_path / name, {"genotypes": None, "positions": rb.Tensor("int64", (None,))}
    )
    (batch,) = rb.Loader(dataset, 3, to="torch")
    assert batch["genotypes"].lengths.tolist() == [3, 0, 5]
    assert torch.arange(10, 20)[batch["positions"][0]].tolist() == [10, 11, 12]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_cross_to_and_from_tensorflow(tf, tmp_path, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1024)
    write_with_tensorflow(tf, tmp_path / "theirs", ({"x": row.tobytes()} for row in values))
    assert_same(rb.open(tmp_path / "theirs", {"x": rb.Tensor(dtype, (1024,))})[:]["x"], values)

    rb.write(tmp_path / "ours.tfrecord", {"x": values})
    (records,) = tf.data.TFRecordDataset(str(tmp_path / "ours.tfrecord")).batch(64)
    parsed = tf.io.parse_example(records, {"x": tf.io.FixedLenFeature((), tf.string)})
    assert_same(tf.io.decode_raw(parsed["x"], dtype).numpy(), values)
