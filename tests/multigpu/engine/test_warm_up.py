"""The warm-up on ranks whose limits differ."""

from dataclasses import replace
from unittest import mock

import torch.distributed as dist
from triton.runtime.jit import JITFunction

from ep_moe.engine.warm_up import run_first_steps
from tests.models.tiny import GREEDY, assert_greedy, engine_of, prompts_of, shared_model

SHORT = replace(GREEDY, max_tokens=3)


def _after_warm_up(device, folder):
    rank = dist.get_rank()
    engine = engine_of(folder, device, warm_up=True, max_batch_size=[2, 9][rank], max_step_tokens=[40, 13][rank])
    if device.type == "cpu":  # where loading has nothing to compile or capture
        run_first_steps(engine._runner, engine._model, engine._limits, engine._group)
    assert not engine.expert_load().any()
    prompts = prompts_of([2, 5][rank], seed=rank)
    with mock.patch.object(JITFunction, "_do_compile", autospec=True, side_effect=JITFunction._do_compile) as compiles:
        done = engine.generate(prompts, SHORT)
    return prompts, done, [f"{call.args[0]} {call.args[1]}" for call in compiles.call_args_list]


def test_the_ranks_warm_up_together_and_then_compile_nothing(run_ranks, folder_of):
    for prompts, done, compiled in run_ranks(2, _after_warm_up, folder_of("olmoe")):
        assert_greedy(shared_model("olmoe"), prompts, done, SHORT.max_tokens)
        assert compiled == []
