"""Ray Data: reading, converting and writing datasets on a cluster."""

from ragbag.errors import import_extra

import_extra("ray.data", "ray")

from ragbag.ray.blocks import as_batch  # noqa: E402
from ragbag.ray.datasink import Datasink, write  # noqa: E402
from ragbag.ray.datasource import Datasource, read  # noqa: E402

__all__ = ["Datasink", "Datasource", "as_batch", "read", "write"]
