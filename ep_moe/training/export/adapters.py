"""Writes a model's adapters as a folder that stock PEFT loads."""

import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.files import explain_write_errors
from ep_moe._utils.modules import plain_name
from ep_moe._utils.torch_compat import children_of
from ep_moe.hf.peft import factors_by_weight, family_names, unwrapped
from ep_moe.hf.peft_format import base_key, exact_patterns, factor_keys, join_experts
from ep_moe.moe.lora import is_plain_linear
from ep_moe.parallel.collectives import all_gather_object, fail_together, is_first
from ep_moe.sharding.state import adapter_names, adapters_by_matrix, full_value, group_of, logical_state
from ep_moe.training.adapters.add import settings_of
from ep_moe.training.adapters.base_check import BaseSample
from ep_moe.training.adapters.changes import changed_names
from ep_moe.training.adapters.targets import Modules
from ep_moe.training.export.folder import publish_adapters, stage_adapters


def export_adapters(model: nn.Module, folder: str | os.PathLike) -> None:
    """Write the adapters for `peft.PeftModel.from_pretrained` and `load_adapters`, in place of those in `folder`.

    Every rank calls it, and the first one writes. The folder also holds the other weights that were trained, and PEFT's
    own LoRA adapters, if the model has those beside ours.
    """
    folder, group = Path(folder), group_of(model)
    with ExitStack() as stack:
        with fail_together(group), explain_write_errors(folder):
            adapters = _Adapters(model)
            staged = stack.enter_context(stage_adapters(folder)) if is_first(group) else None
        changed = sorted(adapters.changed.union(*all_gather_object(adapters.changed, group)))
        values, base = {}, str(BaseSample(Modules(model)))
        for name in (*adapters.factor_names, *changed):
            gathered = adapters.gather(name)
            if staged is not None:
                values[name] = gathered.to("cpu", copy=True)
        with fail_together(group), explain_write_errors(folder):
            if staged is not None:
                if bad := [name for name, tensor in values.items() if tensor.isnan().any()]:
                    raise ValueError(f"{bad[0]} holds NaN, so the adapters are not exported")
                publish_adapters(folder, staged, *adapters.for_peft(values, changed), base)
                stack.close()


class _Adapters:
    """What a model's export holds. Tensors go by their names in the state dict of the model without its wrappers."""

    def __init__(self, model: nn.Module) -> None:
        if (settings := settings_of(model)) is None:
            raise ValueError(f"{type(model).__name__} has no adapters: call add_lora first")
        self._root, self._settings = unwrapped(model), settings
        inside = set(self._root.parameters())
        if outside := [name for name, parameter in model.named_parameters() if parameter not in inside]:
            raise ValueError(f"{outside[0]} has no place among PEFT's LoRA adapters: use save_adapters")
        self._modules, self._state = Modules(self._root).by_path, logical_state(self._root)
        named = self._root.named_parameters(remove_duplicate=False)
        self._parameters: dict[str, Tensor] = {plain_name(name): parameter for name, parameter in named}
        ours = set(adapter_names(self._root))
        self._family_names = family_names(self._root, [name for name in self._state if name not in ours])
        changed = changed_names(self._root, all_buffers=False)
        # A tied weight goes under all of its names: transformers replaces each one that it reads, which unties it.
        held = {parameter for name, parameter in self._parameters.items() if name in changed}
        self.changed = {name for name in self._family_names if name in changed or self._parameters.get(name) in held}

        # By the family's name of each adapted matrix: the names of a and b, and the scale, of each of its adapters.
        self._factors: dict[str, list[tuple[str, str, float]]] = defaultdict(list)
        names = {parameter: name for name, parameter in self._parameters.items()}
        for matrix, adapter in adapters_by_matrix(self._root, self._parameters).items():
            if matrix in self._family_names:
                self._factors[self._family_names[matrix]].append((names[adapter.a], names[adapter.b], adapter.scale))
        for matrix, a, b, scale in factors_by_weight(self._root):
            self._factors[matrix].append((names[a], names[b], scale))
        if top := [matrix for matrix in self._factors if "." not in matrix]:
            raise ValueError(f"PEFT cannot adapt {top[0]}, which belongs to the outermost module: use save_adapters")
        self.factor_names = [name for found in self._factors.values() for a, b, _ in found for name in (a, b)]

    def gather(self, name: str) -> Tensor:
        return full_value(self._state[name], self._parameters.get(name))

    def for_peft(self, values: dict[str, Tensor], changed: list[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the config."""
        rank, alpha, dropout = self._settings
        by_module = defaultdict(list)
        for matrix in self._factors:
            by_module[matrix.rpartition(".")[0]].append(matrix.rpartition(".")[2])
        tensors, ranks = {}, {}
        targets: dict[str, list[str]] = {"target_modules": [], "target_parameters": []}
        for path, names in by_module.items():
            in_order = [name for name, _ in self._modules[path].named_parameters(recurse=False) if name in names]
            is_linear = is_plain_linear(self._modules[path])
            for index, name in enumerate(in_order):
                # Several adapters of one matrix add up to one, of the sum of their ranks.
                found = self._factors[f"{path}.{name}"]
                a = torch.cat([values[a].float() for a, _, _ in found], dim=-2)
                b = torch.cat([values[b].float() * (scale / (alpha / rank)) for _, b, scale in found], dim=-1)
                target = path if is_linear else f"{path}.{name}"
                targets["target_modules" if is_linear else "target_parameters"].append(target)
                ranks[target] = a.shape[-2]
                keys = factor_keys(path, index, len(in_order))
                tensors[keys[0]], tensors[keys[1]] = join_experts(a, b) if a.ndim == 3 else (a, b)

        wrappers = {path: len(names) for path, names in by_module.items()}
        copied = self._modules_to_save(changed, wrappers)
        tensors |= {base_key(self._family_names[name], wrappers): values[name] for name in changed}
        others = {name: own for name, own in ranks.items() if own != rank}
        generates = "lm_head" in children_of(self._root) and hasattr(self._root, "prepare_inputs_for_generation")
        return {key: tensor.contiguous() for key, tensor in tensors.items()}, {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if generates else None,
            "base_model_name_or_path": getattr(self._root, "name_or_path", None) or None,
            "inference_mode": True,
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": dropout,
            "bias": "none",
            "rank_pattern": exact_patterns(others.items()),
            "alpha_pattern": exact_patterns((name, own * alpha / rank) for name, own in others.items()),
            "target_modules": targets["target_modules"],
            "target_parameters": targets["target_parameters"] or None,
            "modules_to_save": copied or None,
        }

    def _modules_to_save(self, changed: list[str], wrappers: dict[str, int]) -> list[str]:
        """The plain modules that trained as a whole. PEFT loads any other tensor straight into the base model."""
        uses = Counter(self._parameters.get(name) for name in self._family_names)
        untied = {self._family_names[n] for n in changed if n in self._parameters and uses[self._parameters[n]] == 1}
        paths = [name.rpartition(".")[0] for name in sorted(untied) if name.endswith(".weight")]
        return [
            path
            for path in paths
            if not any(self._modules[path].children())
            and wrappers.keys().isdisjoint((path, path.rpartition(".")[0]))
            and untied.issuperset(f"{path}.{name}" for name in self._modules[path].state_dict())
        ]
