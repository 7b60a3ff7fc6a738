"""What an H100 and its host achieve in a training step. `benchmarks/fit_training_rates.py` fits the rates."""

from typing import NamedTuple


class Rates(NamedTuple):
    # TFLOP/s
    matrices: float = 711
    wide_matrices: float = 13.4  # in fp32
    experts: float = 711
    packed_experts: float = 507
    muon: float = 492
    cudnn: float = 550  # attention, by its kernel, on heads of 128
    flash: float = 282
    masked: float = 300
    wide: float = 42.6
    # GB/s
    memory: float = 2940
    strided: float = 2300
    pairs: float = 6870  # the rows of the experts' pairs
    adapters: float = 1760  # the same, where adapters read them
    queries: float = 2030  # four passes over them, beside attention's products
    loss: float = 2380
    casts: float = 2490
    adamw: float = 3010
    host_link: float = 39  # PCIe
    # µs of the GPU
    kernel: float = 1.34
    # µs of the host
    call: float = 92.3
    backward_call: float = 18.2
    routed_layer: float = 3750  # beside its calls, in each direction
    tensor: float = 10.7  # a parameter, in each direction
    replay: float = 1570  # of a layer's CUDA graph
    model: float = 935  # what it launches around its layers, in each direction
    trainer: float = 8720  # the same for the trainer, with the balancing losses
    each_pass: float = 4040  # of the trainer, while the GPU waits
    each_step: float = 7970
    update_tensor: float = 14.9


H100 = Rates()
