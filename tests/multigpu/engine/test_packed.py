"""Checkpoints in 4-bit formats across ranks."""

import pytest
import torch

from ep_moe.hf.packed_slices import PackedSlice
from ep_moe.parallel import Placements
from tests.models.test_packed_checkpoints import save_packed, widened
from tests.models.test_quantized import SHORT
from tests.models.tiny import assert_greedy, engine_of, prompts_of


def _load_and_move(device, folder):
    read, real = set(), PackedSlice.packed

    def noting(part, device, expert):
        if ".experts." in part.key:
            read.add(expert if len(part.shape) == 3 else int(part.key.split(".")[-3]))
        return real(part, device, expert)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackedSlice, "packed", noting)
        engine = engine_of(folder, device, dtype=torch.float32)
    prompts = prompts_of(2, seed=torch.distributed.get_rank())
    before = engine.generate(prompts, SHORT)
    engine.rebalance(Placements(8, [[[7, 0, 5, 2], [3, 6, 1, 4]]] * len(engine.placements.layers)))
    return (
        read,
        engine._model.layers[1].mlp.experts.gate_up_proj.format,
        prompts,
        before,
        engine.generate(prompts, SHORT),
    )


@pytest.mark.parametrize(("kind", "format"), [("modelopt", "NVFP4"), ("mxfp4", "MXFP4"), ("int4", "INT4")])
def test_each_rank_reads_its_own_experts_which_then_move_packed(run_ranks, tmp_path, kind, format):
    model = widened(save_packed(tmp_path, kind))
    for rank, (read, held_as, prompts, *runs) in enumerate(run_ranks(2, _load_and_move, tmp_path)):
        assert (read, held_as) == (set(range(4 * rank, 4 * rank + 4)), format)
        for completions in runs:
            assert_greedy(model, prompts, completions, SHORT.max_tokens)
