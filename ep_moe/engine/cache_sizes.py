"""What the KV cache's blocks cost, and how its memory is divided between all tokens and the window pool."""

from ep_moe._utils.tensors import cdiv
from ep_moe.engine.scheduler import Limits
from ep_moe.engine.window_blocks import WindowPool
from ep_moe.models.decoder import Decoder

_TYPICAL_WINDOWS = 4  # where memory is short, both pools are full at once if requests are about so many windows long


def cache_bytes(model: Decoder, block_size: int, window_blocks: int = 1) -> tuple[int, int]:
    """Of one block in each layer, or `window_blocks` if it has a window, and of one request's recurrent state."""
    caches = model.new_caches(1, block_size, 1, window_blocks)
    blocks, states = (model.cache_tensors(caches, recurrent=recurrent) for recurrent in (False, True))
    return sum(tensor.nbytes for tensor in blocks), sum(tensor.nbytes for tensor in states)


def divide_cache(
    model: Decoder, limits: Limits, budget: int | None, cache_tokens: int | None, required_tokens: int
) -> tuple[int, WindowPool | None]:
    """The blocks for `cache_tokens`, or as many as fit the `budget` and a full batch could use, and the window pool.

    There is no pool where it would save no memory. `required_tokens` is the max_seq_len that the user asked for.
    """
    size, layer_bytes = limits.block_size, cache_bytes(model, limits.block_size)[0]
    window_bytes = cache_bytes(model, size, window_blocks=2)[0] - layer_bytes
    routing_bytes = 2 * model.routed_layers * model.config.num_experts_per_tok
    full_bytes, sequence = layer_bytes - window_bytes + size * routing_bytes, cdiv(limits.max_seq_len, size)
    most = cdiv(cache_tokens, size) if cache_tokens else min(limits.max_batch_size * sequence, 2**30 // size)
    budget = most * (full_bytes + window_bytes) if budget is None else budget
    undivided = min(budget // (full_bytes + window_bytes), most)
    if not window_bytes:
        return undivided, None

    pool = WindowPool(model.window, size, limits.max_step_tokens)
    in_use = pool.needed_by(limits.max_batch_size)
    blocks = in_use + min(in_use, budget // 8 // window_bytes)  # the second part is for prefix caching
    if not cache_tokens:
        request_bytes = (
            pool.per_request * window_bytes + min(_TYPICAL_WINDOWS * pool.per_request, sequence) * full_bytes
        )
        # One long sequence comes before the windows of a batch.
        set_aside = max(min(sequence * full_bytes, budget // 2), cdiv(required_tokens, size) * full_bytes)
        blocks = min(blocks, pool.needed_by(budget // request_bytes), (budget - set_aside) // window_bytes)
    blocks = max(blocks, pool.needed_by(1))
    if blocks >= undivided:
        return undivided, None
    return min((budget - blocks * window_bytes) // full_bytes, most), pool._replace(num_blocks=blocks)
