"""Unsloth's LoRA on experts, which it applies to PEFT's adapters by patching both libraries for the whole process."""

import importlib
import os
import tempfile


def patch() -> None:
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", tempfile.mkdtemp())  # or it writes into the current folder
    importlib.import_module("unsloth")
    importlib.import_module("unsloth_zoo.temporary_patches.qwen3_moe").patch_qwen3_moe()
