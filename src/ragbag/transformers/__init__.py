"""transformers' `Trainer`, on `rb.Loader`.

trainer     the subclass, which makes the loaders and chooses the fields that the model takes
training    a loader's epochs as the Trainer's, and its position in each checkpoint
evaluation  batches and gathering that count each record once, on any number of ranks
"""

from ragbag.errors import MissingExtraError, how_to_install, import_extra

import_extra("accelerate", "transformers")
if not hasattr(import_extra("transformers", "transformers").Trainer, "get_resumed_dataloader"):
    raise MissingExtraError(
        f"this version of transformers cannot resume a Loader. {how_to_install('transformers')}"
    )

from ragbag.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
