"""One routed layer's forward pass on the busiest rank. Its steps run one after another: nothing overlaps."""

from typing import NamedTuple

from ep_moe._utils.tensors import cdiv
from ep_moe.cost_model.kernel_times import CURVES, PACK_GB_PER_S, experts_in_use
from ep_moe.cost_model.sizes import Sizes
from ep_moe.cost_model.traffic import count_rows, row_bytes

MAX_EP_SIZE = 256


class Link(NamedTuple):
    gb_per_s: float  # for one GPU, in each direction
    latency_us: float

    def there_and_back_us(self, size: float) -> float:
        return 2 * self.latency_us + size / (self.gb_per_s * 1e3) if size else 0.0


class Setup(NamedTuple):
    gpus: int
    gpus_per_node: int
    inside_node: Link
    between_nodes: Link
    weights: str = "bf16"
    dispatch: str = "bf16"
    spare_slots: int = 0
    imbalance: float = 1.0


class Estimate(NamedTuple):
    ep_size: int
    tokens: int  # on each rank
    slots: int
    weight_bytes: int  # of the whole model
    buffer_bytes: int
    inside_node_bytes: int  # dispatch plus combine
    between_nodes_bytes: int
    experts_us: float  # the shared ones too
    exchange_us: float
    layer_us: float


def ep_sizes(sizes: Sizes, gpus: int) -> list[int]:
    """Those that use every GPU, and give each an expert."""
    return [size for size in range(1, min(gpus, sizes.experts, MAX_EP_SIZE) + 1) if gpus % size == 0]


def estimate(sizes: Sizes, setup: Setup, ep_size: int, tokens: int) -> Estimate:
    slots = min(cdiv(sizes.experts, ep_size) + setup.spare_slots, sizes.experts)
    packed_weights = sizes.routed_layers * slots * 3 * sizes.hidden * sizes.width + sizes.packable_weights
    weight_bytes = round(packed_weights * CURVES[setup.weights].bits / 8) + 2 * sizes.plain_weights
    experts_us = _experts_us(sizes, setup, ep_size, tokens, slots)
    if ep_size == 1:
        return Estimate(ep_size, tokens, slots, weight_bytes, 0, 0, 0, experts_us, 0.0, experts_us)

    rows = count_rows(sizes, ep_size, setup.gpus, setup.gpus_per_node, setup.imbalance)
    both_ways = tokens * sum(row_bytes(sizes, setup.dispatch == "fp8"))
    packed, received, inside, between = (round(count * both_ways) for count in rows)
    # Pack reads the tokens and writes the rows. Combine does the reverse.
    kernels_us = (2 * tokens * 2 * sizes.hidden + packed) / (PACK_GB_PER_S * 1e3)
    links_us = max(setup.inside_node.there_and_back_us(inside), setup.between_nodes.there_and_back_us(between))
    times = experts_us, kernels_us + links_us, experts_us + kernels_us + links_us
    return Estimate(ep_size, tokens, slots, weight_bytes, packed + received, inside, between, *times)


def _experts_us(sizes: Sizes, setup: Setup, ep_size: int, tokens: int, slots: int) -> float:
    curve, all_tokens = CURVES[setup.weights], ep_size * tokens
    even = cdiv(sizes.experts, ep_size) * sizes.top_k / sizes.experts  # the rank's pairs for each token
    pairs = min(even * setup.imbalance, sizes.top_k, slots)
    in_use = experts_in_use(slots, pairs / slots, all_tokens)
    shared = curve.experts_us(sizes.hidden, sizes.shared_width, 1, tokens) if sizes.shared_width else 0.0
    return curve.experts_us(sizes.hidden, sizes.width, in_use, pairs * all_tokens, all_tokens == 1) + shared
