"""Finds a model's LoRA adapters by the matrices that they change, so that an export or the Engine can merge them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from ep_moe._utils.modules import plain_name
from ep_moe.hf.experts import matrix_layout
from ep_moe.moe.lora import LoRA
from ep_moe.sharding.split import find_experts


def adapter_names(model: nn.Module) -> list[str]:
    adapters = [(path, module) for path, module in model.named_modules() if isinstance(module, LoRA)]
    return [plain_name(name) for path, module in adapters for name, _ in module.named_parameters(path)]


class Adapter(NamedTuple):
    b: Tensor
    a: Tensor
    scale: float
    transposed: bool

    def map(self, function: Callable[[Tensor], Tensor]) -> "Adapter":
        return self._replace(b=function(self.b), a=function(self.a))

    def update(self, experts: int | slice) -> Tensor:
        """What it adds to the matrices of those experts, in fp64."""
        update = self.scale * self.b[experts].double() @ self.a[experts].double()
        return update.mT if self.transposed else update

    def merged(self, matrices: Tensor, expert: int) -> Tensor:
        return matrices[expert] + self.update(expert)


def adapters_by_matrix(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Adapter]:
    """By the name of the matrices that each one changes. `state` holds the model's tensors by their plain names."""
    adapters = {}
    for path, module in find_experts(model).items():
        if (lora := getattr(module, "lora", None)) is not None:
            *matrices, transposed = matrix_layout(module)
            for matrix, name in zip(matrices, ("gate_up", "down"), strict=True):
                b, a = (state[plain_name(f"{path}.lora.{name}_{side}")] for side in "ba")
                adapters[plain_name(f"{path}.{matrix}")] = Adapter(b, a, lora.scale, transposed)
    return adapters
