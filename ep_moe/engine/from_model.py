"""`Engine.from_model`: an Engine beside a model that is being trained, with one copy of the frozen weights for both."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ep_moe.engine import build
from ep_moe.engine.scheduler import Limits
from ep_moe.engine.weights.source import Source, language_model, ranks_holding, read_source
from ep_moe.engine.weights.store import Weights, is_same_memory
from ep_moe.engine.weights.whole import WholeUpdate
from ep_moe.models.families import check_family
from ep_moe.models.layers import Linear
from ep_moe.models.loading.loader import checksum
from ep_moe.models.loading.vocabulary import Vocabulary, vocabulary_of
from ep_moe.models.loading.weight_map import HEAD
from ep_moe.moe.module_state import is_exact, split_state
from ep_moe.parallel import Placements
from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together
from ep_moe.parallel.dtensor import local_tensor, own_slices
from ep_moe.parallel.placement.layer import Placement

if TYPE_CHECKING:
    from ep_moe.engine.engine import Engine

_STATE_COPIES = 3  # of each trainable tensor: its gradient, and Adam's two moments


@torch.inference_mode(False)
def from_model(cls: type["Engine"], model: nn.Module, *, tokenizer: Any = None, **options: Any) -> "Engine":
    """For a transformers model, split for training or not. `options` are those of `from_pretrained`.

    The two share each frozen tensor that this rank holds as the Engine needs it. The Engine copies the others, and
    runs the model's LoRA adapters unmerged. It is exact if the model is.
    """
    group = build.expert_group(options.get("group"), options.get("device"))
    with fail_together(ranks_holding(model, group)):
        if "revision" in options:
            raise TypeError("from_model takes no revision: it reads no checkpoint")
        origin = _TrainedModel(model)
        trained_in = split_state(model).dtype or origin.embedding.dtype
        dtype = options["dtype"] = options.get("dtype") or trained_in
        if options.setdefault("exact", is_exact(model)) and is_exact(model) and dtype != trained_in:
            raise ValueError(f"dtype is {dtype}, but an exact Engine must compute as its model does, in {trained_in}")
    if options.get("placements") is None and not options.get("spare_slots"):
        options["placements"] = _placements_like(origin.source, group)
    options["device"] = options.get("device") or origin.embedding.device
    return build.from_pretrained(cls, origin, tokenizer=tokenizer, **options)  # type: ignore[arg-type]


class _TrainedModel(build.Origin):
    shares = True

    def __init__(self, model: nn.Module) -> None:
        self._outer, self._model = model, language_model(model) if isinstance(model, nn.Module) else model
        if not hasattr(self._model, "get_input_embeddings"):
            raise TypeError(f"model is a {type(model).__name__}, expected one of transformers' language models")
        check_family(type(self._model).__name__, self._model.config.model_type)
        self.source = read_source(model)
        self._embedding_name = next(name for name in self.source.tensors if name.endswith("embed_tokens.weight"))
        self.embedding = local_tensor(self.source.tensors[self._embedding_name])

    def config(self) -> Any:
        return copy.deepcopy(self._model.config)

    def vocabulary(self, tokenizer: Any) -> Vocabulary:
        settings = getattr(self._model, "generation_config", None)
        return vocabulary_of(self._model.config, settings, tokenizer, "was given without a tokenizer")

    def load(self, weights: Weights, limits: Limits, group: Group, warm_up: bool) -> bool:
        model = weights.model
        if any(all_gather_object(self._has_own_head(), ranks_holding(self._outer, group))) and model.lm_head is None:
            model.lm_head = Linear(model.config.hidden_size, model.config.vocab_size, False, device="meta")
        WholeUpdate(weights, self._outer, group).apply()
        if group is not None:
            check_same("the checksum of the model's weights", checksum(model), group)
        return False

    def bytes_to_come(self) -> int:
        return _STATE_COPIES * sum(local_tensor(each).nbytes for each in self._outer.parameters() if each.requires_grad)

    def _has_own_head(self) -> bool:
        """Whatever the config says."""
        source = self.source
        is_adapted = not {HEAD, self._embedding_name}.isdisjoint([*source.adapters, *source.merges])
        return is_adapted or not is_same_memory(local_tensor(source.tensors.get(HEAD, self.embedding)), self.embedding)


def _placements_like(source: Source, group: Group) -> Placements | None:
    """Each rank's experts in the trainer, where an even split would need others, and so a copy."""
    if group is None:
        return None
    matrices = [tensor for name, tensor in source.tensors.items() if name.endswith("experts.down_proj")]
    held = [list(by_rank) for by_rank in zip(*all_gather_object(list(map(_held, matrices)), group), strict=False)]
    count = len(matrices[0]) if matrices else 0
    if not held or not all(all(by_rank) and len(set().union(*by_rank)) == count for by_rank in held):
        return None
    even = Placement(count, group.size()).by_rank
    fits = all(set(own) <= set(theirs) for by_rank in held for own, theirs in zip(even, by_rank, strict=True))
    return None if fits else Placements(count, held)


def _held(matrix: Tensor) -> list[int]:
    """The experts of which this rank holds the whole matrix."""
    is_whole = local_tensor(matrix).shape[1:] == matrix.shape[1:]
    return list(range(len(matrix))[own_slices(matrix)[0]]) if is_whole else []
