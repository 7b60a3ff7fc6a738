"""cuDNN's attention, which comes with torch."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def mla_prefill(sdpa: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa)
