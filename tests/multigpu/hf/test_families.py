"""Every family of the installed transformers on 2 ranks, against the stock model in one process."""

import inspect
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import ep_moe
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.documents import keeps_documents_apart
from tests.families import VOCAB, families, inputs_for, tiny_family
from tests.marks import slow_on_cpu
from tests.training.models import gathered

# One of each kind of router, and one whose layers run twice. The others are slow.
QUICK = ("cohere2_moe", "deepseek_v4", "gemma4", "inkling2_loop", "zaya")
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in families()]
TOLERANCE = 1e-4
LENGTHS = (9, 15)  # of two documents, each past the windows, chunks and indexers' budgets


def _tokens(rank, device):
    return torch.randint(1, VOCAB, (2, 12 + rank), generator=torch.Generator().manual_seed(rank)).to(device)


def _main_loss(family, model, rank, device):
    ids = _tokens(rank, device)
    torch.manual_seed(rank)  # some routers draw numbers in training
    logits = model(**inputs_for(family, ids), use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten().roll(1) % logits.shape[-1])


def _scores(router, config, logits):
    """From the config, or else from the text of the router's code."""
    source = inspect.getsource(type(router).forward)
    name = getattr(config, "expert_selection_fn", None)
    if "score_fn" in source:
        name = config.scoring_func
    elif name is None:
        name = "sigmoid" if "sigmoid" in source or "scoring_function" in source else "softmax"
    return {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "sqrtsoftplus": F.softplus(logits).sqrt()}[name]


def _stock_losses(family, model, rank, device):
    """The main loss, the balance loss and the z-loss."""
    config, balances, squares, projected = model.config.get_text_config(), [], [], []

    def on_router(router, args, outputs):
        logits, _, ids = outputs[:3] if outputs[0].is_floating_point() else outputs[2::-1]
        logits = (projected.pop() if "Gemma" in type(router).__name__ else logits).double()
        if family == "zaya":  # it reports its last choice, which is no expert, as the first
            ids = (logits.softmax(1) + router.balancing_biases).argmax(1)
        squares.append((logits.exp().sum(1).log() ** 2).mean())
        if "Hash" not in type(router).__name__:  # as in transformers' own loss
            scores = _scores(router, config, logits)
            means = (scores / scores.sum(1, keepdim=True)).mean(0)
            balances.append(len(means) * sum((ids == e).double().mean() * mean for e, mean in enumerate(means)))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith((".gate", ".router")) and type(module).__name__.endswith(
                ("Router", "MoEV1Gate", "Gating")
            ):
                hooks.enter_context(module.register_forward_hook(on_router))
            elif name.endswith(".router.proj"):
                hooks.enter_context(module.register_forward_hook(lambda _, args, out: projected.append(out)))
        main = _main_loss(family, model, rank, device)
    return (main, torch.stack(balances).mean(), torch.stack(squares).mean()) if balances else (main,)


def _refusal(model):
    """Parallelize the model, or return the error that names what is wrong with it."""
    try:
        ep_moe.parallelize(model)
    except ValueError as error:
        assert any(name in str(error) for name in (type(model).__name__, *dict(model.named_parameters())))
        return f"refused: {error}"


def _check_gradients(device, family):
    rank, stock, model = dist.get_rank(), tiny_family(family).train().to(device), tiny_family(family).train()
    if refusal := _refusal(model):
        return refusal
    if model.supports_gradient_checkpointing:
        enable_activation_checkpointing(model, use_reentrant=False)
    expected = [_stock_losses(family, stock, other, device) for other in range(2)]
    (sum(sum(losses) for losses in expected) / 2).backward()

    losses, outcome = [_main_loss(family, model, rank, device)], "right"
    if len(expected[rank]) == 1:  # the block routes, with a plain Linear
        with pytest.raises(ValueError, match=f"{type(model).__name__} has no router"):
            ep_moe.aux_loss(model)
        outcome = "aux_loss refused"
    else:
        losses += [ep_moe.aux_loss(model), ep_moe.router_z_loss(model)]
    assert [loss.item() for loss in losses] == pytest.approx([loss.item() for loss in expected[rank]], rel=1e-5)
    sum(losses).backward()
    _assert_same_gradients(model, stock)
    return outcome


def _assert_same_gradients(model, stock):
    wanted = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    actual = {name: gathered(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    assert actual.keys() == wanted.keys()
    # Some gradients, such as that of a bias of the keys, are zero but for rounding.
    rounding = 1e-7 * max(gradient.norm() for gradient in wanted.values())
    for name, gradient in wanted.items():
        error = (actual[name].to(gradient.device) - gradient).norm()
        assert error <= TOLERANCE * gradient.norm() + rounding, f"{name}: relative error {error / gradient.norm():.1e}"


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_and_losses(run_ranks, record_property, family):
    first, second = run_ranks(2, _check_gradients, family)
    assert first == second
    record_property("outcome", first)


def _check_labels(device, family):
    """The model's own loss, on rows that are packed where the family allows it."""
    stock, model = tiny_family(family).train().to(device), tiny_family(family).train()
    if _refusal(model) or not hasattr(stock, "lm_head"):
        return {}

    def loss_of(model, rank):
        ids = _tokens(rank, device)
        positions = torch.cat([torch.arange(5), torch.arange(ids.shape[1] - 5)]).expand(2, -1).to(device)
        packing = {"position_ids": positions} if keeps_documents_apart(stock) else {}
        torch.manual_seed(rank)
        return model(input_ids=ids, labels=ids.where(ids % 4 > 0, -100), use_cache=False, **packing).loss

    expected = [loss_of(stock, rank) for rank in range(dist.get_world_size())]
    (sum(expected) / len(expected)).backward()
    (loss := loss_of(model, dist.get_rank())).backward()
    assert loss.item() == pytest.approx(expected[dist.get_rank()].item(), rel=1e-5)
    _assert_same_gradients(model, stock)
    return ep_moe.fused_parts(model)


@pytest.mark.parametrize("world", [slow_on_cpu(1), 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_models_own_loss_and_its_gradients(run_ranks, record_property, family, world):
    record_property("fused", run_ranks(world, _check_labels, family)[0])


@torch.no_grad()
def _check_documents(device, family):
    stock, model = tiny_family(family).to(device), tiny_family(family)
    refused = _refusal(model)
    ids = torch.randint(1, VOCAB, (2, sum(LENGTHS)), generator=torch.Generator().manual_seed(dist.get_rank())).to(
        device
    )
    positions = torch.cat([torch.arange(length) for length in LENGTHS]).expand(2, -1).to(device)
    alone = torch.cat([stock(**inputs_for(family, part), use_cache=False).logits for part in ids.split(LENGTHS, 1)], 1)

    def is_as_alone(logits):
        return bool((logits - alone).norm() <= TOLERANCE * alone.norm())

    if verdict := keeps_documents_apart(model):
        assert is_as_alone(model(**inputs_for(family, ids), position_ids=positions).logits)
    elif not refused:
        with pytest.raises(ValueError, match=f"{model.config.model_type} with .* a row of its own"):
            model(**inputs_for(family, ids), position_ids=positions)
    stock_is_right = is_as_alone(stock(**inputs_for(family, ids), position_ids=positions, use_cache=False).logits)
    assert stock_is_right or not keeps_documents_apart(stock)
    return verdict, stock_is_right


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_are_as_alone_or_refused(run_ranks, record_property, family):
    (verdict, stock_is_right), _ = run_ranks(2, _check_documents, family)
    record_property("packing", "kept apart" if verdict else "refused, needlessly" if stock_is_right else "refused")


@pytest.mark.parametrize("family", FAMILIES)
def test_flash_attention_is_told_where_documents_start(family):
    model, seen = tiny_family(family), []
    model.config.get_text_config()._attn_implementation_internal = "flash_attention_2"
    assert not keeps_documents_apart(model, rows=2)
    if not keeps_documents_apart(model, rows=1):
        return

    def attention(module, query, key, value, *args, position_ids=None, **kwargs):
        seen.append(position_ids)
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    transformers.AttentionInterface.register("stand_in", attention)
    model.config.get_text_config()._attn_implementation_internal = "stand_in"
    positions = torch.tensor([[0, 1, 2, 0, 1]])
    model(input_ids=positions + 1, position_ids=positions, use_cache=False)
    assert seen and all(given is not None and given.equal(positions) for given in seen)
