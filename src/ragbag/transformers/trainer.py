"""`Trainer`: the subclass that puts ragbag's loaders into transformers' loops."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import transformers

from ragbag.batch.columns import Batch, batch_length
from ragbag.batch.pad import Pad
from ragbag.batch.record import records_of
from ragbag.dataset.dataset import Dataset
from ragbag.errors import UsageError
from ragbag.integrations.packed_models import PACKING_INPUTS, check_packing, is_packed
from ragbag.loader import Loader
from ragbag.loader.assignment import fewest_for_equal_steps
from ragbag.loader.loader import delivery_and_ranks
from ragbag.loader.model_inputs import IGNORED_LABEL
from ragbag.transformers.evaluation import EvaluationBatches, share_of
from ragbag.transformers.training import RagbagPosition, TrainingBatches

SHUFFLES = {"random": True, "sequential": False}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer, which takes ragbag's datasets and loaders wherever it takes a dataset.

    Args:
        model, args: as for transformers. For a dataset, `args` gives the batch size, seed,
            sampling strategy, `dataloader_drop_last` and `dataloader_num_workers`.
        data_collator: called with each batch of a dataset's records. Without one, batches are
            those of `to="transformers"`, padded with the tokenizer's or the model's pad token.
        others, options: as for transformers. `train_dataset` and `eval_dataset` may each be an
            `rb.Dataset`, or an `rb.Loader` with `to="transformers"` to pack or to use a budget.

    Examples:
        >>> import transformers
        >>> _ = rb.write("a.arrow", [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4)
        >>> config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
        >>> args = transformers.TrainingArguments("run", max_steps=2, report_to=[])
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> trainer = rb.transformers.Trainer(model, args, train_dataset=rb.open("a.arrow"))
        >>> result = trainer.train()  # doctest: +ELLIPSIS
        {'train_runtime': ...}
        >>> result.global_step
        2
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        super().__init__(model, args, data_collator, *others, **options)
        self._default_collator = self.data_collator if data_collator is None else None
        self._evaluation: EvaluationBatches | None = None
        self.add_callback(RagbagPosition())

    def get_train_dataloader(self) -> Any:
        data = self.train_dataset
        if not isinstance(data, Dataset | Loader):
            return super().get_train_dataloader()
        self._check(data)
        loader = data if isinstance(data, Loader) else self._training_loader(data)
        return TrainingBatches(loader, self._finish, self.args.process_index)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingBatches):
            return dataloader  # its position is restored, so there is nothing to skip
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Dataset | Loader):
            return self._evaluation_batches(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Dataset | Loader):
            return self._evaluation_batches(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def training_step(self, model: Any, inputs: Batch, *others: Any, **options: Any) -> Any:
        self._check_packing(model, inputs)
        return super().training_step(model, inputs, *others, **options)

    def prediction_step(self, model: Any, inputs: Batch, *others: Any, **options: Any) -> Any:
        self._check_packing(model, inputs)
        labels = inputs.get("labels")
        if self._predicts_next_token and labels is not None:
            labels = labels[..., 1:]
        results = super().prediction_step(model, inputs, *others, **options)
        if self._evaluation is not None and results[0] is not None:
            self._evaluation.note_loss(results[0], labels)
        return results

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        given = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(*given)
        args, gather = self.args, self.gather_function  # type: ignore[has-type]
        # Each step's loss must be the mean of this rank's batch alone, to be weighted afterwards.
        averages, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        self.gather_function = functools.partial(dataloader.gather, full_rows=args.eval_batch_size)
        self._evaluation = dataloader
        try:
            output = super().evaluation_loop(*given)
        finally:
            args.average_tokens_across_devices, self.gather_function = averages, gather
            self._evaluation = None
        if (loss := dataloader.mean_loss()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        return output

    def _check(self, data: Dataset | Loader) -> None:
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "ragbag's Trainer gives each rank its own records, which tensor, context and "
                "sequence parallelism cannot use. Give the dataset to transformers.Trainer."
            )
        if isinstance(data, Dataset):
            return
        to, ranks = delivery_and_ranks(data)
        if to != "transformers" or self._has_collator:
            raise UsageError(
                'a Loader for the Trainer needs to="transformers", and takes no data_collator. '
                "To use a collator, pass the dataset itself."
            )
        if (ranks.rank, ranks.count) != (self.args.process_index, self.args.world_size):
            raise UsageError(
                f"the Loader is rank {ranks.rank} of {ranks.count}, but the Trainer is rank "
                f"{self.args.process_index} of {self.args.world_size}. Give the Loader no rank= or "
                "world_size=, or pass the dataset itself."
            )

    def _training_loader(self, dataset: Dataset) -> Loader:
        args = self.args
        size = getattr(self, "_train_batch_size", args.train_batch_size)  # auto_find_batch_size's
        if args.train_sampling_strategy not in SHUFFLES:
            raise UsageError(
                f"train_sampling_strategy={args.train_sampling_strategy!r} is not supported. For "
                'records of like length, pass rb.Loader(ds, rb.Budget(...), to="transformers").'
            )
        drop_last, ranks = args.dataloader_drop_last, args.world_size
        if not drop_last and fewest_for_equal_steps(len(dataset), size, ranks) > len(dataset):
            warnings.warn(
                f"{len(dataset)} records in batches of {size} cannot give {ranks} ranks equal "
                "steps, so each epoch leaves out its last few, as with dataloader_drop_last.",
                stacklevel=2,
            )
            drop_last = True
        seed = args.seed if args.data_seed is None else args.data_seed
        shuffle = SHUFFLES[args.train_sampling_strategy]
        return self._loader(dataset, size, shuffle=shuffle, seed=seed, drop_last=drop_last)

    def _evaluation_batches(self, data: Dataset | Loader) -> EvaluationBatches:
        self._check(data)
        if isinstance(data, Loader):
            data.set_epoch(0)
            dataset, loader, own_steps, steps = data.dataset, data, len(data), len(data)
        else:
            args, dataset = self.args, data
            size = args.eval_batch_size
            share, own_steps, steps = share_of(data, size, args.process_index, args.world_size)
            loader = self._loader(share, size, rank=0, world_size=1)
        return EvaluationBatches(dataset, loader, own_steps, steps, self._finish, self.accelerator)

    def _loader(self, dataset: Dataset, batch_size: int, **options: Any) -> Loader:
        if self.args.remove_unused_columns:
            if not (used := [name for name in dataset.schema if name in self._model_fields()]):
                raise UsageError(
                    f"the model takes none of the fields {list(dataset.schema)}. Use ds.rename(), "
                    "or set remove_unused_columns=False if a collator reads them."
                )
            dataset = dataset[used]
        if not self._has_collator:
            options |= {"to": "transformers", "device": self.args.device, "pad": self._pad()}
        return Loader(dataset, batch_size, workers=self.args.dataloader_num_workers, **options)

    def _pad(self) -> Pad:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        holders = tokenizer, getattr(self._bare_model, "config", None)
        tokens = [getattr(holder, "pad_token_id", None) for holder in holders]
        fill = next((token for token in tokens if token is not None and token >= 0), 0)
        is_left = getattr(tokenizer, "padding_side", None) == "left"
        return Pad(fill, side="left" if is_left else "right")

    def _finish(self, batch: Batch) -> Batch:
        """A loader's batch, as the model is to get it."""
        inputs = dict(batch)
        if self.args.remove_unused_columns:
            used = self._model_fields().union(PACKING_INPUTS if is_packed(batch) else ())
            inputs = {name: value for name, value in batch.items() if name in used}
        if self._has_collator:
            return dict(self.data_collator(records_of(inputs, batch_length(inputs))))
        if self._predicts_next_token and "labels" in inputs and self.compute_loss_func is None:
            # Nothing predicts a row's first label, yet for some models the Trainer would count it.
            inputs["labels"] = inputs["labels"].clone()
            inputs["labels"][..., :1] = IGNORED_LABEL
        return inputs

    def _check_packing(self, model: Any, inputs: Mapping[str, Any]) -> None:
        if is_packed(inputs) and isinstance(bare := self._bare_model, transformers.PreTrainedModel):
            check_packing(bare, model, self.args.device)

    def _model_fields(self) -> set[str]:
        parameters = inspect.signature(self._bare_model.forward).parameters
        return {*parameters, *self.label_names, "label", "label_ids"}

    @property
    def _has_collator(self) -> bool:
        return self.data_collator is not self._default_collator

    @property
    def _bare_model(self) -> Any:
        """The model without the wrappers of distributed training, compiling and PEFT."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def _predicts_next_token(self) -> bool:
        model = self._bare_model
        is_generative = isinstance(model, transformers.PreTrainedModel) and model.can_generate()
        return is_generative and not model.config.is_encoder_decoder
