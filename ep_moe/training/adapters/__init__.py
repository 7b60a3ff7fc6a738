"""LoRA for a whole model: which modules get adapters, adding them, and their files."""

from ep_moe.training.adapters.add import adapter_settings, add_lora
from ep_moe.training.adapters.files import load_adapters, save_adapters

__all__ = ["adapter_settings", "add_lora", "load_adapters", "save_adapters"]
