"""Building a cohort on a cluster."""

import pytest
from genomics.cohorts import Cohort, dense_cohort, everyone

import ragbag as rb
from ragbag.genomics.building import planning


def test_parts_are_built_by_ray(ray, tmp_path, monkeypatch):
    contigs, records = {}, []
    for name in "123":
        contigs[name], lines = dense_cohort(name, sites=100)
        records += [name + line[1:] for line in lines]
    here = Cohort(tmp_path, contigs, records)
    monkeypatch.setattr(planning, "MIN_PART_BYTES", 1)
    assert rb.genomics.build(here.vcf, here.fasta, tmp_path / "ray", workers="ray") == here.report
    regions = [(name, 0, 1600) for name in contigs]
    assert everyone(tmp_path / "ray", regions) == everyone(here.store, regions)
    with pytest.raises(rb.Error, match="not phased"):
        Cohort(tmp_path / "bad", "ACGT", ["1 2 C T 0/1"], workers="ray")
