"""The slow imports, done once in the process that ranks and commands fork from."""

import atexit
import contextlib
import gc
import importlib
import os

# Whichever test starts this process, its kernels are defined for Triton's compiler.
os.environ.pop("TRITON_INTERPRET", None)

# CUDA does not survive a fork. Even asking torch for a GPU starts it, as DeepSpeed and Inductor do on import.
HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

gc.disable()
for module in (
    "ep_moe.cli.main",
    "ep_moe.cli.train.run",
    *(f"transformers.models.{name}.modeling_{name}" for name in importlib.import_module("tests.tiny_models").FAMILIES),
    *(() if HAS_GPU else ("deepspeed", "torch._inductor.compile_fx")),  # DeepSpeed's first engine imports the second
    *(() if HAS_GPU else ("peft", "trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer", "trl.trainer.sft_trainer")),
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "tensorboard.compat.proto.event_pb2",
    "pytest",
):
    with contextlib.suppress(ImportError):  # the test that needs it will say so
        importlib.import_module(module)
# The first call builds the table of every family.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("mixtral")
del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
gc.freeze()  # or a child's first collection would walk, and so copy, all of this memory
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
gc.enable()
