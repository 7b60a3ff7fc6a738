"""Unsloth's LoRA on experts, which it applies to PEFT's adapters by patching both libraries for the whole process."""

import importlib


def patch() -> None:
    importlib.import_module("unsloth")
    importlib.import_module("unsloth_zoo.temporary_patches.qwen3_moe").patch_qwen3_moe()
