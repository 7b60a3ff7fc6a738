"""Puts the decodes of a batch before its prefills."""

from collections.abc import Callable, Sequence

from ep_moe._utils.checks import check_range


def reorder_batch(
    scheduled_tokens: Sequence[int], swap_states: Callable[[int, int], object], decode_threshold: int = 1
) -> bool:
    """Call `swap_states(prefill_index, decode_index)` as few times as possible, and return whether it was called.

    A decode is a request with at most `decode_threshold` scheduled tokens. The order within each kind is not kept.
    """
    check_range("decode_threshold", decode_threshold, 1)
    is_decode = [bool(tokens <= decode_threshold) for tokens in scheduled_tokens]
    decodes = sum(is_decode)
    early_prefills = [index for index in range(decodes) if not is_decode[index]]
    late_decodes = [index for index in reversed(range(decodes, len(is_decode))) if is_decode[index]]
    for prefill, decode in zip(early_prefills, late_decodes, strict=True):
        swap_states(prefill, decode)
    return bool(early_prefills)
