"""What `test_jax_sharding.py` runs on each of one or two JAX hosts, with two devices apiece."""

import functools
import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ragbag as rb


def attempt(dataset, batch_size, device, **options):
    """Each batch's global shapes and the ids that this host holds, or else the error."""
    batches = []
    try:
        for batch in rb.Loader(dataset, batch_size, to="jax", device=device, **options):
            arrays = {name: getattr(column, "values", column) for name, column in batch.items()}
            shards = {str(s.index): s.data.tolist() for s in batch["id"].addressable_shards}
            batches.append(
                {
                    "shapes": {name: array.shape for name, array in arrays.items()},
                    "split": [n for n, a in arrays.items() if not a.sharding.is_fully_replicated],
                    "ids": [number for ids in shards.values() for number in ids],
                    "total": int(jax.jit(lambda array: array.sum())(arrays["tokens"])),
                }
            )
    except rb.Error as error:
        return {"error": str(error), "after": len(batches)}
    return batches


def main(path, hosts, host, address):
    if hosts > 1:
        from jax._src.lib import _jax

        on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = on_loopback
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, hosts, host, **options)
    ds, fixed = rb.open(path), rb.Pad(length=6)
    mesh = Mesh(np.array(jax.devices()).reshape(hosts, 2), ("host", "local"))

    def by(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    rows = by(("host", "local"))
    cases = {
        "name": attempt(ds, 4, "cpu"),
        "first device": attempt(ds, 4, jax.devices()[0]),
        "even": attempt(ds.select(range(16)), 4, rows, pad=fixed),
        "dropped": attempt(ds, 4, rows, pad=fixed, drop_last=True),
        "short": attempt(ds, 4, rows, pad=fixed),
        "ragged": attempt(ds, 4, rows, drop_last=True),
        "longest": attempt(ds, 4, rows, pad=True, drop_last=True),
        "packed": attempt(ds, rb.Pack("tokens", 6, 2), rows, drop_last=True),
        "budget": attempt(ds, rb.Budget("tokens", 12), rows, pad=True),
        "odd size": attempt(ds, 3, rows, pad=fixed, drop_last=True),
        "two axes": attempt(ds, 4, by("host", "local"), pad=fixed, drop_last=True),
        "odd length": attempt(ds, 4, by("host", "local"), pad=rb.Pad(length=7), drop_last=True),
        "everything": attempt(ds, 4, rows, pad=fixed, drop_last=True, rank=0, world_size=1),
        "hosts alike": attempt(ds, 4, by("local"), pad=fixed),
        "hosts alike, as told": attempt(ds, 4, by("local"), pad=True, rank=0, world_size=1),
    }
    print(json.dumps(cases))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
