"""What happens when a new torch moves the private parts that the collate function relies on."""

import numpy as np
import pytest
from support import run_python

import ragbag as rb

BREAKAGES = {
    "gone": "sys.modules['torch.utils.data._utils.collate'] = None",
    "ignored": """
        from torch.utils.data._utils import collate
        fake = types.ModuleType('collate')
        fake.default_collate_fn_map = {}
        sys.modules[collate.__name__] = fake
    """.strip(),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_without_torchs_table_records_still_read_and_one_warning_gives_the_remedy(
    torch, tmp_path, breakage
):
    rb.write(tmp_path / "a.arrow", [{"id": n, "tokens": np.arange(n)} for n in range(4)])
    code = f"""
        import sys, types, warnings
        from torch.utils.data import DataLoader
        import ragbag as rb
        {BREAKAGES[breakage]}
        ds = rb.open(sys.argv[1])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [ds[n]["id"] for n in range(4)] == [0, 1, 2, 3]
            (batch,) = DataLoader(rb.open(sys.argv[1], ["id"]), 4)
        assert batch["id"].tolist() == [0, 1, 2, 3]
        print(*[each.message for each in caught], sep="\\n")

        from ragbag.integrations.torch_collate import collate_records
        (batch,) = DataLoader(ds, 4, collate_fn=collate_records)
        assert batch["tokens"].lengths.tolist() == [0, 1, 2, 3]
    """
    printed = run_python(code, tmp_path / "a.arrow")
    assert printed.count("collate_fn=ragbag.integrations.torch_collate.collate_records") == 1


def test_large_batches_leave_a_worker_without_torchs_shared_constructor(
    torch, tmp_path, monkeypatch
):
    values = np.arange(2**18, dtype="float32").reshape(4, -1)
    rb.write(tmp_path / "a.arrow", {"x": values})
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", classmethod(lambda cls: None))
    loader = torch.utils.data.DataLoader(
        rb.open(tmp_path / "a.arrow"), 4, num_workers=1, multiprocessing_context="fork"
    )
    assert np.array_equal(next(iter(loader))["x"], values)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_tensor_that_numpy_cannot_hold_leaves_a_worker_by_torchs_own_route(torch, tmp_path):
    def add_odd_tensor(records):
        batch = torch.utils.data.default_collate(records)
        batch["odd"] = torch.ones(2, dtype=torch.complex32)
        return batch

    rb.write(tmp_path / "a.arrow", {"id": np.arange(2)})
    loader = torch.utils.data.DataLoader(
        rb.open(tmp_path / "a.arrow"),
        2,
        num_workers=1,
        collate_fn=add_odd_tensor,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert next(iter(loader))["odd"].dtype == torch.complex32
