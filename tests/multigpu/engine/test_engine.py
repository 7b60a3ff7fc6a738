"""The Engine with its experts split over ranks, each of which has its own prompts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import ep_moe
from ep_moe import Engine, SamplingParams
from ep_moe.parallel import init_distributed
from tests.marks import slow_on_cpu
from tests.models.quantized_files import gguf_model, write_fp8, write_gguf
from tests.models.tiny import (
    EVERYTHING,
    FAMILIES,
    GREEDY,
    WINDOWED,
    assert_all_blocks_free,
    assert_greedy,
    engine_of,
    model_of,
    prompts_of,
    shared_model,
    watch_steps,
    what_happened,
)
from tests.multigpu.stand_in_gpus import StandInGpus
from tests.processes import run_processes
from tests.tiny_models import randomize

SHORT = SamplingParams(temperature=0, max_tokens=3, logprobs=True)

# One family for each kind of attention and of experts.
UNLIKE = "granitemoe", "deepseek_v3", "glm5_next", "gpt_oss", "gemma4_text", "qwen3_5_moe"


def _own_prompts():
    """The third rank has none."""
    return prompts_of([5, 2, 0][dist.get_rank()], seed=dist.get_rank())


def _generate(device, folder):
    engine = engine_of(folder, device)
    steps, prompts = watch_steps(engine), _own_prompts()
    completions = engine.generate(prompts, GREEDY)
    held = len(engine._model.layers[-1].mlp.experts.down_proj)
    return prompts, completions, what_happened(steps), held


@pytest.mark.parametrize(
    ("world", "family"),
    [
        *((slow_on_cpu(2, family) if family not in UNLIKE else (2, family)) for family in FAMILIES),
        (3, FAMILIES[0]),
        *(slow_on_cpu(3, family) for family in FAMILIES[1:6]),
    ],
)
def test_greedy_tokens_and_logprobs(run_ranks, folder_of, world, family):
    results = run_ranks(world, _generate, folder_of(family))
    for prompts, completions, _, _ in results:
        assert_greedy(shared_model(family), prompts, completions)
    assert results[0][2] == EVERYTHING
    assert [held for *_, held in results] == {2: [4, 4], 3: [3, 3, 2]}[world]


def _generate_past_windows(device, folder, family):
    engine, prompts = engine_of(folder, device, **WINDOWED), prompts_of([4, 1][dist.get_rank()])
    steps, length = watch_steps(engine), [30, 9][dist.get_rank()]
    assert_greedy(shared_model(family), prompts, engine.generate(prompts, replace(GREEDY, max_tokens=length)), length)
    assert engine._limits.window_pool is not None
    assert_all_blocks_free(engine)
    return what_happened(steps)


@pytest.mark.parametrize("family", ["gpt_oss", slow_on_cpu("gemma4_text")])
def test_the_window_pool(run_ranks, folder_of, family):
    assert run_ranks(2, _generate_past_windows, folder_of(family), family)[0] == EVERYTHING


def _assert_runs_as(engine, model):
    prompts = prompts_of(2, seed=dist.get_rank())
    assert_greedy(model, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)


def _misbehave(device, folder, others):
    rank, model = dist.get_rank(), shared_model("olmoe")
    with pytest.raises(FileNotFoundError, match="config"):
        engine_of(folder.parent if rank else folder, device)
    with pytest.raises(ValueError, match="float16 on rank 1"):
        engine_of(folder, device, dtype=torch.float16 if rank else None)
    with pytest.raises(ValueError, match="fp8_activations is True on rank 0 but False on rank 1"):
        engine_of(folder, device, fp8_activations=not rank)
    for other in others:
        with pytest.raises(ValueError, match=f"{other.name}' on rank 1 differs"):
            engine_of(other if rank else folder, device)
    engine = Engine.from_pretrained(folder, memory_fraction=0.01)
    with pytest.raises(ValueError, match="id 999"):
        engine.generate([[999 if rank else 1]])
    with pytest.raises(ValueError, match=r"lacks model\.embed"):
        engine.update_weights({} if rank else model)
    _assert_runs_as(engine, model)
    with pytest.raises(ValueError, match="checksum of the new weights"):
        engine.update_weights(randomize(model_of("olmoe"), seed=rank))
    with pytest.raises(RuntimeError, match="repeat it"):
        engine.generate([[1]])
    engine.update_weights(model)

    for taken in (0, 2):  # one rank walks away from its stream
        if rank == 0:
            _assert_runs_as(engine, model)
        else:
            stream = engine.stream(prompts_of(3), GREEDY)
            assert len([next(stream) for _ in range(taken)]) == taken
            stream.close()

    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    weights["model.embed_tokens.weight"][9] = torch.nan
    engine.update_weights(weights)
    with pytest.raises(FloatingPointError, match=r"prompts\[0\]" if rank else "another rank"):
        engine.generate([[9 if rank else 1]], GREEDY)
    engine.update_weights(model)
    _assert_runs_as(engine, model)

    torch.manual_seed(0)
    prompts, params = [[1]] * (2 + 3 * rank), [SamplingParams(max_tokens=6, seed=seed) for seed in (None, 7, 1, 2, 3)]
    return [done.token_ids for done in engine.generate(prompts, params[: len(prompts)])[:2]]


def test_one_ranks_fault_leaves_none_hanging_and_equal_torch_seeds_still_sample_apart(run_ranks, folder_of, tmp_path):
    tuned = model_of("olmoe")
    tuned.model.layers[1].mlp.experts.down_proj.data[7] += 1
    tuned.save_pretrained(tmp_path / "one-expert")
    model_of("olmoe", clip_qkv=2.0).save_pretrained(tmp_path / "one-setting")
    (unseeded, seeded), other = run_ranks(2, _misbehave, folder_of("olmoe"), sorted(tmp_path.iterdir()))
    assert unseeded != other[0]
    assert seeded == other[1]


def _from_a_worker_thread(device, folder):
    def work():
        engine = engine_of(folder, None)
        _assert_runs_as(engine, shared_model("olmoe"))
        return engine._model.norm.weight.device

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result() == device


def test_a_worker_thread_uses_its_ranks_device(run_ranks, folder_of):
    assert run_ranks(2, _from_a_worker_thread, folder_of("olmoe")) == [True, True]


def _load_onto_stand_ins(folder, asked):
    """Prints the card that the weights would go to, the group's, and those of the collectives up to there."""
    gpus = StandInGpus("abcd")

    def load(model, checkpoint, device, *options):
        print(device, gpus.bound, set(gpus.collectives))
        raise ValueError("far enough")

    ep_moe.engine.build.load = load
    if asked is None:
        init_distributed()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="far enough"):
        pool.submit(Engine.from_pretrained, folder, device=asked).result()


@pytest.mark.parametrize(("asked", "cards"), [(["cuda:3", "cuda:2"], [3, 2]), ([None, None], [0, 1])])
def test_the_weights_and_the_collectives_are_on_the_ranks_card(folder_of, asked, cards):
    results = run_processes([partial(_load_onto_stand_ins, folder_of("olmoe"), device) for device in asked])
    for result, card in zip(results, cards, strict=True):
        assert (result.returncode, result.stdout) == (0, f"cuda:{card} cuda:{card} {{{card}}}\n"), result.stderr


def _update(device, folder, ep_size, alone):
    def trained():
        return randomize(ep_moe.add_lora(model_of("deepseek_v3"), 2, targets="all"), seed=1)

    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())] if alone else None
    engine = engine_of(folder, device, group=groups and groups[dist.get_rank()])
    model = ep_moe.parallelize(trained(), ep_size=ep_size)
    with torch.no_grad():
        model(torch.ones(1, 3, dtype=torch.int64, device=device))  # FSDP2 may leave weights gathered
    engine.update_weights(model)
    _assert_runs_as(engine, trained())


def _update_from_deepspeed(device, folder):
    def trained():
        return randomize(model_of("olmoe"), seed=1)

    engine, model = engine_of(folder, device), trained()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine.update_weights(
        ep_moe.integrations.deepspeed.initialize(model, ep_size=2, config=config, optimizer=optimizer)[0]
    )
    _assert_runs_as(engine, trained())


def test_update_weights_from_deepspeeds_engine(run_ranks, folder_of):
    pytest.importorskip("deepspeed")
    run_ranks(2, _update_from_deepspeed, folder_of("olmoe"))


def _generate_packed(device, path):
    engine, prompts = engine_of(path, device, dtype=torch.float32), prompts_of(2, seed=dist.get_rank())
    return prompts, engine.generate(prompts, SHORT), engine._model.layers[-1].mlp.experts.down_proj.shape[0]


@pytest.mark.parametrize("format", ["FP8", "GGUF"])
def test_quantised_experts_are_split_too(run_ranks, tmp_path, format):
    model = gguf_model("granitemoe") if format == "GGUF" else model_of("deepseek_v3")
    path = write_gguf(model, tmp_path / "model.gguf") if format == "GGUF" else write_fp8(model, tmp_path)
    for prompts, completions, held in run_ranks(2, _generate_packed, path):
        assert_greedy(model, prompts, completions, SHORT.max_tokens)
        assert held == 4


@pytest.mark.parametrize(("ep_size", "alone"), [(2, False), (1, False), (2, True)])
def test_update_weights_from_a_model_that_is_split_for_training(run_ranks, folder_of, ep_size, alone):
    run_ranks(2, _update, folder_of("deepseek_v3"), ep_size, alone)
