import pytest
import torch

from ep_moe.kernels.common.runtime import backend, gpu_of
from ep_moe.kernels.gemm import tiles
from ep_moe.kernels.routing import rows, sort
from tests.oracles import skip_interpreted_bf16


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, any_device):
    skip_interpreted_bf16(any_device, request.param, request)
    return request.param


@pytest.fixture
def half(triton_device):
    """The 16-bit type that the kernels can be checked in here."""
    return torch.bfloat16 if triton_device.type == "cuda" else torch.float16


@pytest.fixture
def many_tokens(monkeypatch):
    """Leaves only the GEMMs to the interpreter, where one program for each token would take most of the time."""
    for module in (rows, sort):
        monkeypatch.setattr(module, "use_kernel", lambda tensor: tensor.is_cuda)


@pytest.fixture
def change_gpu(triton_device, monkeypatch):
    """A function that replaces fields of the `Gpu` that every operator sees."""

    def change(**fields):
        gpu = gpu_of(triton_device)._replace(**fields)
        monkeypatch.setattr(backend(), "gpu_of", lambda device: gpu)

    return change


@pytest.fixture
def hopper(device):
    if not gpu_of(device).runs_hopper_kernels:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["hopper", "hopper-tall", "portable"])
def gpu_path(request, triton_device, many_tokens, change_gpu, monkeypatch):
    """Runs the test on the tiles of each kind of GPU, and on Hopper's tiles of either height, whatever the size."""
    if request.param == "portable":
        change_gpu(has_tma=False)
    elif not gpu_of(triton_device).runs_hopper_kernels:
        pytest.skip("needs a Hopper GPU: Gluon has no interpreter")
    monkeypatch.setattr(tiles, "_TALL_ROWS", 0 if request.param == "hopper-tall" else torch.inf)
