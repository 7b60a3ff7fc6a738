"""The loss never computes the logits, and a program that reads them gets what it got before."""

import copy
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

from ep_moe import fused_parts, token_logprobs
from ep_moe.hf.fusion.logits import DeferredLogits
from ep_moe.hf.fusion.loss import reduce_logits, target_entropies
from tests.families import tiny_family
from tests.hf.fusion.models import POSITIONS, assert_same_training, fused, own_loss, stock_and_fused, tokens
from tests.training.models import assert_match

HEADS = {
    "plain": ("qwen3_moe", {}),
    "tied": ("qwen3_moe", {"tie_word_embeddings": True}),
    "scaled": ("granitemoe", {"logits_scaling": 6.0}),
    "capped": ("gemma4", {"final_logit_softcapping": 1.5}),
    "biased": ("phimoe", {"lm_head_bias": True}),
}


@pytest.fixture
def no_logits(monkeypatch):
    monkeypatch.setattr(DeferredLogits, "_values", lambda self: pytest.fail("the logits were computed"))


@pytest.mark.parametrize("head", HEADS)
def test_every_kind_of_head(device, no_logits, head):
    stock, model = stock_and_fused(HEADS[head][0], device, **HEADS[head][1])
    assert "loss" in fused_parts(model)
    assert_same_training(stock, model, own_loss(device))


@pytest.mark.parametrize("head", ["scaled", "capped", "biased"])
def test_logprobs_and_entropies_at_a_temperature(device, no_logits, monkeypatch, head):
    stock, model = stock_and_fused(HEADS[head][0], device, **HEADS[head][1])
    monkeypatch.setattr("ep_moe.hf.fusion.entropy._CHUNK_LOGITS", 5 * len(stock.lm_head.weight))
    ids = tokens(device)
    targets, weights = ids.where(ids % 3 > 0, -100), torch.arange(24.0, device=device).view(2, 12)

    def loss_of(each):
        if each is stock:
            odds = torch.distributions.Categorical(logits=stock(ids).logits.double() / 0.4)
            logprobs, entropies = odds.log_prob(ids.roll(-1, 1))[:, :-1], odds.entropy() * (targets >= 0)
        else:
            logprobs = token_logprobs(model, ids, temperature=0.4)
            torch.manual_seed(0)  # PhiMoE's router draws noise
            entropies = reduce_logits(model, lambda logits: target_entropies(logits, targets, 0.4), input_ids=ids)
        return (weights[:, 1:] * logprobs).sum() + 10 * (weights * entropies).sum()

    assert_same_training(stock, model, loss_of)
    with pytest.raises(ValueError, match="temperature is 0"):
        token_logprobs(model, ids, temperature=0)


def test_the_arguments_that_trainers_pass(device, no_logits):
    models, ids = stock_and_fused("qwen3_moe", device), tokens(device)
    for inputs in (
        {"labels": ids.where(ids % 3 > 0, -100), "num_items_in_batch": torch.tensor(50)},
        {"shift_labels": ids.flip(1), "num_items_in_batch": 7, "output_router_logits": True},
    ):
        assert_same_training(*models, own_loss(device, **inputs))


def test_what_it_cannot_fuse_takes_the_logits(device):
    models, ids = stock_and_fused("qwen3_moe", device), tokens(device)
    assert_same_training(*models, own_loss(device, ignore_index=int(ids[0, 3])))
    for model in models:
        model.loss_function = lambda logits, labels, *args, **kwargs: logits.square().mean()
    assert_same_training(*models, own_loss(device))
    own = tiny_family("qwen3_moe")
    own.loss_function = models[0].loss_function
    assert "loss" not in fused_parts(fused(own))


def test_a_batch_without_targets_leaves_finite_gradients(device):
    _, model = stock_and_fused("qwen3_moe", device)
    (loss := own_loss(device, labels=torch.full((2, 12), -100, device=device))(model)).backward()
    assert loss.isnan() and not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("head", HEADS)
def test_a_loss_of_the_logits_beside_the_models_own(device, head):
    def loss_of(model):
        output = model(tokens(device), labels=tokens(device))
        return output.loss + (output.logits / 2).logsumexp(-1).square().mean()

    assert_same_training(*stock_and_fused(HEADS[head][0], device, **HEADS[head][1]), loss_of)


def test_a_compiled_loss_of_the_logits_has_its_gradient(device):
    torch.compiler.reset()
    z_loss = torch.compile(lambda logits: logits.logsumexp(-1).square().mean(), backend="aot_eager")

    def loss_of(model):
        output = model(tokens(device), labels=tokens(device))
        return output.loss + z_loss(output.logits)

    assert_same_training(*stock_and_fused("qwen3_moe", device, num_hidden_layers=1), loss_of)


def test_the_logits_own_gradient_is_refused_since_it_lacks_the_losss(device):
    output = stock_and_fused("qwen3_moe", device)[1](tokens(device), labels=tokens(device))
    for ask in (
        lambda: output.logits.register_hook(lambda gradient: gradient / 2),
        output.logits.retain_grad,
        lambda: torch.autograd.grad(output.loss + output.logits.sum(), output.logits),
        lambda: torch.autograd.backward(output.loss, inputs=[output.logits]),
    ):
        with pytest.raises(RuntimeError, match="fuse=False"):
            ask()


def test_logits_from_no_grad_can_become_a_leaf(device):
    with torch.no_grad():
        logits = stock_and_fused("qwen3_moe", device)[1](tokens(device), labels=tokens(device)).logits
    logits.requires_grad = True
    logits.sum().backward()
    assert logits.requires_grad and logits.grad.all()


def test_the_copy_of_the_head_goes_with_the_logits(device):
    output = stock_and_fused("qwen3_moe", device)[1](tokens(device), labels=tokens(device))
    node, weight = output.logits.grad_fn, weakref.ref(output.logits.operands.weight)
    del output
    assert node is not None and weight() is None


def test_a_later_loss_type_counts(device):
    models = stock_and_fused("qwen3_moe", device)
    for model in models:
        model.loss_type = "ForMaskedLM"
    assert_same_training(*models, own_loss(device))


def _saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _in_place(logits):
    logits[0] = 0
    logits /= 2
    return logits * 3


READS = {
    "numpy": lambda logits: torch.from_numpy(logits.cpu().numpy()),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "in-place": _in_place,
    "data": lambda logits: logits.data,
    "stacked": lambda logits: torch.stack([logits, logits.float()]),
    "times-a-tensor": lambda logits: logits * logits.new_tensor(2.0),
    "cast": lambda logits: logits.to(torch.float64).to("cpu"),
    "saved": _saved,
    "pickled": lambda logits: pickle.loads(pickle.dumps(logits)),
    "copied": copy.deepcopy,
    "text": lambda logits: torch.tensor(float(f"{logits}".count("["))),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_the_logits_are_those_of_the_forward_pass_however_they_are_read(device, read, mode):
    found = []
    for model in stock_and_fused("granitemoe", device, num_hidden_layers=1):
        with mode():
            output = model(tokens(device), labels=tokens(device), output_hidden_states=True)
            model.lm_head.weight.zero_(), output.hidden_states[-1].zero_()
            found.append({"logits": READS[read](output.logits)})
    assert_match(*found)


def _logprobs(model, ids, **inputs):
    logits = model(ids, use_cache=False, **inputs).logits
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("head", ["tied", "capped", "biased"])
def test_token_logprobs(device, no_logits, head, fuse):
    family, settings = HEADS[head]
    stock, model = (tiny_family(family, **settings).to(device) for _ in range(2))
    model, inputs = fused(model) if fuse else model, {"position_ids": torch.tensor(POSITIONS, device=device)}
    factors = torch.randn(2, 11, generator=torch.Generator().manual_seed(0)).to(device)

    def loss_of(one):
        return (factors * (token_logprobs if one is model else _logprobs)(one, tokens(device), **inputs)).sum()

    assert_same_training(stock, model, loss_of)
    assert type(model(tokens(device)).logits) is torch.Tensor
    assert isinstance(model(tokens(device), labels=tokens(device)).logits, DeferredLogits) == fuse


def test_token_logprobs_of_a_head_that_it_cannot_fuse_and_after_an_error(device):
    stock, model = stock_and_fused("qwen3_moe", device)
    with pytest.raises(ValueError, match="the model's logits has shape"):
        token_logprobs(model, tokens(device), logits_to_keep=1)
    assert type(model(tokens(device)).logits) is torch.Tensor
    for one in (stock, model):
        one.lm_head.register_forward_hook(lambda module, args, logits: logits.sin())
    assert_match({"": token_logprobs(model, tokens(device))}, {"": _logprobs(stock, tokens(device))})
    with pytest.raises(TypeError, match="model is a Linear"):
        token_logprobs(model.lm_head, tokens(device))


@pytest.mark.parametrize(
    "change", [lambda logits: logits / 2, lambda logits: logits.sin_()], ids=["scaled", "in-place"]
)
def test_token_logprobs_follow_a_hook_on_the_model(device, change):
    stock, model = stock_and_fused("qwen3_moe", device)
    for one in (stock, model):
        one.register_forward_hook(lambda module, args, output: setattr(output, "logits", change(output.logits)))
    assert_same_training(
        stock, model, lambda one: (token_logprobs if one is model else _logprobs)(one, tokens(device)).sum()
    )
