"""One real use of each extra, for an environment that has little else. It needs no pytest.

`python uses.py EXTRA [URL OPTIONS]` runs one in the working folder. A remote use is given a folder
that holds `one.arrow`, with its `storage_options` as JSON.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import ragbag as rb

RECORDS = 20


def write_records(path, **options):
    tokens = [np.arange(1, 3 + number % 5) for number in range(RECORDS)]
    rb.write(path, {"input_ids": tokens, "id": np.arange(RECORDS)}, **options)


def records():
    write_records("records.arrow", overwrite=True)
    return rb.open("records.arrow")


def assert_all_load(ds, **options):
    batches = list(rb.Loader(ds, 8, shuffle=True, pad=True, **options))
    assert sorted(int(each) for batch in batches for each in batch["id"]) == list(range(RECORDS))
    return batches[0]


def use_torch():
    batch = assert_all_load(records(), to="torch")
    import torch

    assert isinstance(batch["input_ids"], torch.Tensor)
    loader = torch.utils.data.DataLoader(records()[["id"]], batch_size=RECORDS, num_workers=1)
    assert next(iter(loader))["id"].tolist() == list(range(RECORDS))


def use_jax():
    batch = assert_all_load(records(), to="jax")
    import jax

    assert isinstance(batch["input_ids"], jax.Array)


def use_transformers():
    trainer_class = rb.transformers.Trainer
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    loader = rb.Loader(records()[["input_ids"]], rb.Pack("input_ids", 16), to="transformers")
    args = transformers.TrainingArguments("run", max_steps=3, save_steps=2, report_to=[])
    trainer = trainer_class(transformers.LlamaForCausalLM(config), args, train_dataset=loader)
    assert trainer.train().training_loss > 0
    assert trainer.train(resume_from_checkpoint="run/checkpoint-2").global_step == 3


def use_images():
    picture = np.full((40, 60, 3), 100, np.uint8)
    fields = {"png": rb.Image(), "jpeg": rb.Image(format="jpeg")}
    rb.write("pictures.arrow", {name: [picture] * 2 for name in fields}, fields)
    ds = rb.open("pictures.arrow", dict.fromkeys(fields, rb.Image(16, crop="center")))
    for pixels in next(iter(rb.Loader(ds, 2))).values():
        assert pixels.shape == (2, 16, 16, 3) and np.allclose(pixels, 100, atol=1)


def use_audio():
    rb.write("sounds.arrow", {"x": [np.full(8000, 0.5)]}, {"x": rb.Audio(8000)})
    samples = rb.open("sounds.arrow", {"x": rb.Audio(4000)})[0]["x"]
    assert samples.shape == (4000,) and abs(samples[2000] - 0.5) < 0.01


def use_genomics():
    Path("ref.fa").write_text(">chr1\nACGTTGCA\n")
    Path("genes.bed").write_text("chr1\t0\t4\n")
    columns, site = "#CHROM\tPOS\tID\tREF\tALT", "chr1\t2\t.\tC\tG"
    Path("ann.vcf").write_text(
        "##fileformat=VCFv4.2\n##contig=<ID=chr1>\n"
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">\n'
        f"{columns}\tQUAL\tFILTER\tINFO\tFORMAT\tann\n{site}\t.\t.\t.\tGT\t1|0\n"
    )
    rb.genomics.build("ann.vcf", "ref.fa", "from-vcf")
    import pgenlib

    Path("ann.pvar").write_text(f"{columns}\n{site}\n")
    Path("ann.psam").write_text("#IID\nann\n")
    with pgenlib.PgenWriter(b"ann.pgen", 1, 1, False, hardcall_phase_present=True) as out:
        out.append_alleles(np.int32([1, 0]), all_phased=True)
    rb.genomics.build("ann.pgen", "ref.fa", "from-pgen")
    for store in ("from-vcf", "from-pgen"):
        record = rb.genomics.open(store, regions="genes.bed", length=4, encoding="bytes")[0]
        assert list(map(bytes, record["haplotypes"])) == [b"AGGT", b"ACGT"]


def use_ray():
    read, write = rb.ray.read, rb.ray.write
    import ray

    small = {"num_cpus": 3, "include_dashboard": False, "object_store_memory": 2**28}
    with (
        tempfile.TemporaryDirectory(prefix="ray") as sockets,  # their paths must be short
        ray.init(address="local", _temp_dir=sockets, **small),
    ):
        write(f"{Path.cwd()}/copy/", read(records()).map_batches(lambda batch: batch))
    assert_all_load(rb.open("copy"))


def use_store(url, options, *, writes):
    assert_all_load(rb.open(url + "one.arrow", storage_options=options))
    assert_all_load(rb.open(url, storage_options=options))
    if writes:
        write_records(url + "new/", storage_options=options)
        assert_all_load(rb.open(url + "new/", storage_options=options))


LOCAL = {
    "torch": use_torch,
    "jax": use_jax,
    "transformers": use_transformers,
    "images": use_images,
    "audio": use_audio,
    "genomics": use_genomics,
    "ray": use_ray,
}
REMOTE = {
    extra: functools.partial(use_store, writes=extra not in ("hub", "http"))
    for extra in ("s3", "gcs", "azure", "hub", "sftp", "http")
}


if __name__ == "__main__":
    extra, *store = sys.argv[1:]
    if store:
        REMOTE[extra](store[0], json.loads(store[1]))
    else:
        LOCAL[extra]()
