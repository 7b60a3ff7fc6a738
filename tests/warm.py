"""The slow imports, done once in the process that ranks and commands fork from."""

import gc
import importlib
import os

# Whichever test starts this process, its kernels are defined for Triton's compiler.
os.environ.pop("TRITON_INTERPRET", None)

gc.disable()
for module in (
    "ep_moe.cli.main",
    "ep_moe.cli._training",
    *(f"transformers.models.{name}.modeling_{name}" for name in importlib.import_module("tests.tiny_models").FAMILIES),
    "deepspeed",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "torch.utils.tensorboard",
    "pytest",
):
    importlib.import_module(module)
gc.freeze()  # or a child's first collection would walk, and so copy, all of this memory
gc.enable()
