"""An Engine's placements, their change between steps, and its CUDA graphs across ranks."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ep_moe.parallel import Placements
from tests.cli.commands import CHAT_TEMPLATE, on_ranks
from tests.models.quantized_files import write_fp8
from tests.models.tiny import GREEDY, assert_greedy, engine_of, model_of, prompts_of, shared_model
from tests.multigpu.parallel.test_static_gpu import never_waiting
from tests.tiny_models import save_tiny_checkpoint

SHORT = replace(GREEDY, max_tokens=4)


def _own_prompts():
    return prompts_of([3, 1, 0][dist.get_rank()], seed=dist.get_rank())


def _rebalance(device, folder, file):
    model, prompts = shared_model("deepseek_v3"), _own_prompts()
    engine = engine_of(folder, device, spare_slots=1, reuse_prefixes=False, cache_tokens=256)
    first, done = engine.placements, engine.generate(prompts, replace(SHORT, routing=True))
    assert_greedy(model, prompts, done, SHORT.max_tokens)
    load, graphs = engine.expert_load(), dict(engine._runner._graphs)

    planned = engine.rebalance()
    assert planned == engine.placements != first
    assert planned.imbalance(load).mean() < first.imbalance(load).mean()
    assert not engine.expert_load().any()
    assert_greedy(model, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)

    rotated = Placements(8, [[[(expert + 3) % 8 for expert in held] for held in layer] for layer in planned.layers])
    if dist.get_rank() == 0:
        rotated.save(file)
    dist.barrier()
    assert engine.rebalance(file) == rotated
    engine.update_weights(model)
    for each in (engine, engine_of(folder, device, placements=file)):
        assert_greedy(model, prompts, each.generate(prompts, SHORT), SHORT.max_tokens)
    assert graphs.items() <= engine._runner._graphs.items()
    assert bool(graphs) == (device.type == "cuda")
    return load, [completion.routing for completion in done]


@pytest.mark.parametrize("world", [2, 3])
def test_outputs_do_not_change_with_the_placement(run_ranks, folder_of, tmp_path, world):
    results = run_ranks(world, _rebalance, folder_of("deepseek_v3"), tmp_path / "placements.json")
    routing = torch.cat([record[:, :-1] for _, records in results for record in records], 1).flatten(1)
    assert all(
        load.tolist() == [layer.long().bincount(minlength=8).tolist() for layer in routing] for load, _ in results
    )


def _rebalance_while_running(device, path, options):
    engine, prompts = engine_of(path, device, dtype=torch.float32, rebalance_every=3, **options), _own_prompts()
    seen = {engine.placements for _ in engine._steps(prompts, GREEDY)}
    return prompts, engine.generate(prompts, GREEDY), len(seen)


@pytest.mark.parametrize("uneven", [False, True])
def test_quantised_experts_move_between_the_steps_of_a_call(run_ranks, tmp_path, uneven):
    model = model_of("olmoe")
    layers = [[[0, 0, 1, 2, 3], [], [7, 6, 5, 4]]] * model.config.num_hidden_layers
    options = {"placements": Placements(8, layers)} if uneven else {"spare_slots": 2}
    for prompts, completions, placements in run_ranks(
        2 + uneven, _rebalance_while_running, write_fp8(model, tmp_path), options
    ):
        assert_greedy(model, prompts, completions)
        assert placements > 1


def _misplace(device, folder):
    rank, engine = dist.get_rank(), engine_of(folder, device)
    layers = len(engine.placements.layers)
    for placements, error, message in [
        (Placements(8, [[range(5), range(5, 8)]] * layers), ValueError, r"\[5, 3\] slots, but they have \[4, 4\]"),
        (Placements(8, [[range(8)]] * layers), ValueError, "for 1 ranks, but the Engine has 2"),
        (Placements(8, [[range(4), range(4, 8)][:: 1 - 2 * rank]] * layers), ValueError, "checksum of the placements"),
        (folder / "absent.json" if rank else engine.placements, FileNotFoundError, "absent.json"),
        ([[0]], TypeError, "placements is a list"),
    ]:
        with pytest.raises(error, match=message):
            engine.rebalance(placements)
    for name, value in (("spare_slots", 1), ("rebalance_every", 5), ("dispatch_dtype", torch.float8_e4m3fn)):
        with pytest.raises(ValueError, match=f"{name}|placements"):
            engine_of(folder, device, **{name: value} if rank else {})
    assert_greedy(shared_model("olmoe"), [[1]], engine.generate([[1]], SHORT), SHORT.max_tokens)


def test_bad_placements_raise_on_all_ranks_and_change_nothing(run_ranks, folder_of):
    run_ranks(2, _misplace, folder_of("olmoe"))


def _in_fp8(device, folder):
    engines = engine_of(folder, device), engine_of(folder, device, dispatch_dtype=torch.float8_e4m3fn)
    exact, rounded = (torch.tensor(each.generate([[5, 6, 7]], SHORT)[0].logprobs[0]) for each in engines)
    return float((exact - rounded).abs())


def test_fp8_dispatch_changes_logprobs_a_little(run_ranks, folder_of):
    assert all(0 < change < 0.1 for change in run_ranks(2, _in_fp8, folder_of("olmoe")))


def _graphed_and_eager(device, folder, peers):
    prompts, strict_steps = prompts_of([9, 2][dist.get_rank()], seed=dist.get_rank()), []
    params = [replace(GREEDY, max_tokens=8 + 3 * index) for index in range(len(prompts))]
    options = {"max_batch_size": 9, "cache_tokens": 1024, "reuse_prefixes": False}
    with mock.patch.dict(os.environ, EP_MOE_PEER_MEMORY=str(int(peers))):
        eager, graphed = (engine_of(folder, device, cuda_graphs=use, **options) for use in (False, True))
        expected = eager.generate(prompts, params)
        assert graphed.generate(prompts, params) == expected
    for engine in (eager, graphed):
        launch = engine._runner.launch

        def strictly(chunks, decodes, launch=launch, runner=engine._runner):
            if not decodes or (runner._cuda_graphs and not peers):
                return launch(chunks, decodes)
            strict_steps.append(decodes)
            with never_waiting():
                return launch(chunks, decodes)

        engine._runner.launch = strictly
        assert engine.generate(prompts, params) == expected
        del engine._runner.launch
    assert strict_steps
    return prompts, expected, sorted(graphed._runner._graphs)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "peers"), [("deepseek_v3", True), ("kimi_linear", True), ("olmoe", False)])
def test_graphs_across_ranks_give_eagers_tokens_and_no_decode_step_waits(run_ranks, folder_of, family, peers):
    for prompts, completions, graphs in run_ranks(2, _graphed_and_eager, folder_of(family), peers):
        for prompt, completion in zip(prompts, completions, strict=True):
            assert_greedy(shared_model(family), [prompt], [completion], len(completion.token_ids))
        assert len(graphs) >= 4 if peers else not graphs


@pytest.mark.gpu
def test_a_job_whose_graphs_held_nccl_collectives_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("EP_MOE_PEER_MEMORY", "0")
    result = on_ranks(
        2, "generate", save_tiny_checkpoint(tmp_path, chat_template=CHAT_TEMPLATE), "hi", "--max-new-tokens", 6
    )
    assert result.returncode == 0, result.stderr
