"""With `exact=True`, training gives the Engine's log-probabilities bit for bit, on any number of ranks."""

import pytest
import torch
import torch.distributed as dist

import ep_moe
from ep_moe import Engine
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.marks import slow_on_cpu
from tests.models.tiny import CRAMPED, model_of, prompts_of
from tests.rollouts import LAYOUTS, assert_trainer_agrees, results, seeded, trained_logprobs
from tests.training.models import assert_match, gradients_of

PROMPTS, PARAMS = prompts_of(6), seeded(6, max_tokens=6)
EXACT = {"exact": True, "dtype": torch.bfloat16}


def saved(folder, family):
    model_of(family, hidden_act="silu").save_pretrained(folder)
    return folder


def own(values):
    return values[dist.get_rank() :: dist.get_world_size()]


def _agree(device, folder):
    engine = Engine.from_pretrained(folder, **EXACT, **CRAMPED, spare_slots=1)
    rollouts, model = results(engine.generate(own(PROMPTS), own(PARAMS))), ep_moe.from_pretrained(folder, **EXACT)
    for layout in LAYOUTS:
        with torch.set_grad_enabled(layout != "right"), torch.autocast(device.type, enabled=layout == "left"):
            assert_trainer_agrees(model, own(PROMPTS), rollouts, layout, device)
    return rollouts


@pytest.mark.parametrize(
    "family, world",
    [("granitemoe", 2), *(slow_on_cpu(family, 2) for family in ("gpt_oss", "olmoe", "mixtral", "qwen3_moe"))],
)
def test_the_engine_and_the_trainer_agree_with_one_process(run_ranks, device, tmp_path, family, world):
    engine = Engine.from_pretrained(saved(tmp_path, family), device=device, **EXACT, cache_tokens=512)
    alone = results(engine.generate(PROMPTS, PARAMS))
    assert run_ranks(world, _agree, tmp_path) == [alone[rank::world] for rank in range(world)]


def _partly_in_fp32(device):
    def agree(family, wide):
        model = model_of(family).to(device)
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data if any(part in name for part in wide) else parameter.data.bfloat16()
        engine = Engine.from_model(ep_moe.parallelize(model, exact=True), **CRAMPED)
        assert_trainer_agrees(model, PROMPTS[:2], results(engine.generate(PROMPTS[:2], PARAMS[:2])), "packed", device)

    agree("gpt_oss", ["norm", "sinks"])
    agree("qwen3_moe", ["norm"])
    with pytest.raises(ValueError, match="all weights in one dtype, but experts have"):
        agree("qwen3_moe", ["experts"])


@pytest.mark.slow_on_cpu
def test_norms_and_sinks_may_be_in_fp32_but_no_matrix(run_ranks):
    run_ranks(1, _partly_in_fp32)


def _gradients(device, folder):
    model = ep_moe.from_pretrained(folder, exact=True)
    enable_activation_checkpointing(model)
    prompts = own(PROMPTS[1:5])
    new_tokens = [prompt[1:] for prompt in prompts]
    logprobs = trained_logprobs(model, [prompt[:1] for prompt in prompts], new_tokens, "left", device)
    torch.cat(logprobs).sum().backward()
    return gradients_of(model)


@pytest.mark.parametrize("family", ["qwen3_moe", *map(slow_on_cpu, ["gpt_oss", "olmoe"])])
def test_gradients_are_those_of_stock_transformers(run_ranks, tmp_path, family):
    stock = model_of(family, hidden_act="silu")
    stock.save_pretrained(tmp_path)
    for ids in map(torch.tensor, PROMPTS[1:5]):
        (stock(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]).sum() / 2).backward()
    assert_match(run_ranks(2, _gradients, tmp_path)[0], gradients_of(stock))


def _compiled(device, folder):
    model, ids = ep_moe.from_pretrained(folder, **EXACT), torch.tensor(PROMPTS[1:2], device=device)
    assert torch.equal(ep_moe.token_logprobs(torch.compile(model), ids), ep_moe.token_logprobs(model, ids))


@pytest.mark.slow
def test_torch_compile_changes_no_bit(run_ranks, tmp_path):
    run_ranks(1, _compiled, saved(tmp_path, "granitemoe"), timeout=300)


def _refusals(device, folder):
    model = ep_moe.from_pretrained(folder, exact=True)
    ids, layer = torch.tensor([PROMPTS[1][:5]], device=device), model.model.layers[0]
    whole = torch.ones_like(ids)
    gap = whole if dist.get_rank() else torch.tensor([[1, 1, 0, 1, 1]], device=device)
    for inputs in ({"attention_mask": gap}, {"position_ids": (2 - gap).cumsum(1)}):
        with pytest.raises(ValueError, match="has a gap within a sequence"):
            ep_moe.token_logprobs(model, ids, **inputs)
    with layer.self_attn.q_proj.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="q_proj has"):
        ep_moe.token_logprobs(model, ids)
    expected = ep_moe.token_logprobs(model, ids)

    with torch.no_grad():  # a cache that an exact pass has filled serves transformers' own attention
        cache = model.eval()(ids[:, :3], use_cache=True).past_key_values
        logits = model(ids[:, 3:4], past_key_values=cache).logits[0, 0]
    torch.testing.assert_close(logits.log_softmax(0)[ids[0, 4]], expected[0, 3], atol=1e-4, rtol=0)

    for options, message in [({"fuse": False}, "fuse is False"), ({"attention_dropout": 0.1}, "attention_dropout is")]:
        with pytest.raises(ValueError, match=message):
            ep_moe.from_pretrained(folder, exact=True, **options)
    with pytest.raises(ValueError, match="must compute as its model does"):
        Engine.from_model(model, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="exact"):
        ep_moe.from_pretrained(folder, exact=dist.get_rank() == 0)


def test_what_cannot_be_exact_is_refused_on_all_ranks(run_ranks, tmp_path):
    run_ranks(2, _refusals, saved(tmp_path, "qwen3_moe"))
