import pytest


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Six samples with many overlapping variants, on one contig of 3,000 bases."""
    from genomics.cohorts import Cohort, dense_cohort

    return Cohort(tmp_path_factory.mktemp("dense"), *dense_cohort(11, size=3000, sites=800))
