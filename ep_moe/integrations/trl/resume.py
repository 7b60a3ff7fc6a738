"""What a resumed GRPO run needs beyond TRL's checkpoint to go on as if it had never stopped."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import Sampler

from ep_moe.integrations.trl import compat
from ep_moe.moe.module_state import training_group
from ep_moe.parallel.collectives import all_gather_object, fail_together
from ep_moe.training.tensor_files import read_tensors, write_tensors

ROUTING = "routing"  # the one entry of a batch that stays on the host
_FORMAT, _VERSION = "ep_moe rollouts file", 1
_LAYOUT = (
    "world_size",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
)


class SeededByEpoch(Sampler[int]):
    """TRL's sampler draws each epoch's order from one generator, so a resumed run would repeat the first epoch's."""

    def __init__(self, sampler: Any, trainer: Any) -> None:
        self._sampler, self._trainer = sampler, trainer

    def __iter__(self) -> Iterator[int]:
        if self._sampler.shuffle:
            self._sampler.generator.manual_seed(self._sampler.seed + int(self._trainer.state.epoch or 0))
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)


def save_rollouts(trainer: Any, folder: str) -> None:
    """Those that later steps will train on, which came from weights that no checkpoint has."""
    args, (count, batches) = trainer.args, compat.buffer_of(trainer)
    left = batches if count % (args.steps_per_generation * args.num_iterations) else []
    tensors = {f"{index}.{key}": value.clone() for index, batch in enumerate(left) for key, value in batch.items()}
    with fail_together(training_group(trainer.model)):
        write_tensors(_path(args, folder), tensors, _FORMAT, _VERSION, count=str(count), layout=_layout(args))


def load_rollouts(trainer: Any, folder: str) -> None:
    args, group = trainer.args, training_group(trainer.model)
    with fail_together(group):
        path = _path(args, folder)
        tensors, notes = read_tensors(path, _FORMAT, _VERSION) if path.exists() else ({}, {})
    if not all(all_gather_object(notes.get("layout") == _layout(args), group)) or args.ignore_data_skip:
        if tensors:
            warnings.warn(f"the rollouts in '{folder}' do not fit this run's batches: it makes new ones", stacklevel=2)
        return
    batches: defaultdict[int, compat.Batch] = defaultdict(dict)
    for name, tensor in tensors.items():
        index, _, key = name.partition(".")
        batches[int(index)][key] = tensor.clone() if key == ROUTING else tensor.to(args.device, copy=True)
    compat.set_buffer(trainer, int(notes["count"]), [batches[index] for index in sorted(batches)])


def _path(args: Any, folder: str) -> Path:
    return Path(folder, f"rollouts-{args.process_index}.ep_moe")


def _layout(args: Any) -> str:
    return " ".join(f"{name}={getattr(args, name)}" for name in _LAYOUT) + f" reference={args.beta != 0}"
