"""`cp_size`: what a split model returns, and its gradients, against stock transformers in one process."""

import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ep_moe
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.kernels.experts import fused, fused_grad
from tests.marks import slow_on_cpu
from tests.multigpu.hf.context.passes import HEADS, compare, on, packed, padded, tokens, with_labels
from tests.tiny_models import tiny_model
from tests.training.models import Net, assert_match, fill_adapters


def _pair(family, cp_size, settings=None, **options):
    settings = HEADS | ({"num_key_value_heads": 4} if family == "deepseek_v3" else {}) | (settings or {})
    model, stock = (tiny_model(family, **settings).train() for _ in range(2))
    return ep_moe.parallelize(model, cp_size=cp_size, **options), stock


def _uneven(model, group, rank):
    return with_labels(model, tokens(group, 11 + group))


def _shorter_than_the_group(model, group, rank):
    return with_labels(model, tokens(group, 2, rows=3))


def _one_token(model, group, rank):
    return {"loss": model(**on(model, input_ids=tokens(group, 1))).logits.square().mean()}


def _padding(model, group, rank):
    """The last part is all padding. A loss may read the padding too."""
    ids = tokens(group, 12, rows=4)
    out = model(**on(model, input_ids=ids, **padded(ids, (0, 5), (3, 6), (0, 0), (8, 9))))
    return {"loss": out.loss + out.logits.sin().mean(), "logits": out.logits}


def _gap(model, group, rank):
    ids = tokens(group, 9)
    return with_labels(model, ids, attention_mask=(ids % 3 != 0) | (torch.arange(9) == 0))


def _documents(model, group, rank):
    return with_labels(model, tokens(group, 13), **packed([2, 7, 4], [8, 1, 4]))


def _everything_read(model, group, rank):
    """Each rank has a loss of its own, and they read different outputs."""
    ids = tokens(group, 10)
    options = {"output_hidden_states": True, "output_router_logits": True, "num_items_in_batch": 7 + rank}
    out = model(**on(model, input_ids=ids, **padded(ids, (0, 10), (0, 7)), **options))
    own = [out.logits.sin().mean(), out.hidden_states[1].square().mean(), out.router_logits[0].square().mean(), 0]
    states = {"hidden": torch.stack(out.hidden_states), "routers": torch.stack(out.router_logits)}
    return {"loss": (1 + rank) * out.loss + own[rank], "logits": out.logits, "aux": out.aux_loss, **states}


def _logprobs(model, group, rank):
    ids = on(model, ids=tokens(group, 9))["ids"]
    if ep_moe.fused_parts(model):
        logprobs = ep_moe.token_logprobs(model, ids, temperature=0.7)
    else:
        logprobs = (model(ids).logits[:, :-1] / 0.7).log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    return {"loss": logprobs[:, rank:].exp().sum(), "logprobs": logprobs}


def _embeddings(model, group, rank):
    ids, given = tokens(group, 7), torch.randn(2, 7, 48, generator=torch.Generator().manual_seed(group))
    inputs = on(model, inputs_embeds=given, labels=ids)
    seen, factor = torch.zeros_like(given), 1 if ep_moe.fused_parts(model) else 1 / dist.get_world_size()

    @inputs["inputs_embeds"].requires_grad_().register_hook
    def note(grad):
        seen.copy_(grad / factor)

    return {"loss": model(**inputs).loss, "their gradient": seen}


def _last_logits(model, group, rank):
    logits = model(**on(model, input_ids=tokens(group, 9), logits_to_keep=2), return_dict=False)[0]
    return {"loss": F.cross_entropy(logits[:, 0], logits.new_ones(2, dtype=torch.long)), "logits": logits}


def _two_passes(model, group, rank):
    return {"loss": _padding(model, group, rank)["loss"] + _documents(model, group, rank)["loss"]}


def _contract(device, family, cp_size, options, runs, settings=None):
    model, stock = _pair(family, cp_size, settings, **options)
    for run in runs:
        compare(model, stock, cp_size, run)


_BATCHES = [_uneven, _shorter_than_the_group, _padding, _documents]
_OUTPUTS = [_everything_read, _logprobs, _embeddings, _last_logits, _one_token]


@pytest.mark.parametrize(
    ("family", "cp_size", "options", "runs"),
    [
        ("qwen3_moe", 4, {}, _BATCHES),
        ("qwen3_moe", 2, {"ep_size": 4}, _OUTPUTS),
        slow_on_cpu("gpt_oss", 4, {"ep_size": 2}, [_uneven, _padding]),
        pytest.param("deepseek_v3", 2, {"ep_size": 1}, [_documents], marks=pytest.mark.slow),
        pytest.param("deepseek_v3", 2, {"node_size": 2}, [_uneven], marks=pytest.mark.slow),
        pytest.param("qwen3_moe", 2, {"ep_size": 2}, _BATCHES, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", 4, {"ep_size": 1}, _OUTPUTS, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", 4, {"fuse": False}, [*_BATCHES, _everything_read], marks=pytest.mark.slow),
        pytest.param("gpt_oss", 2, {"fuse": False}, [_uneven, _padding], marks=pytest.mark.slow),
        pytest.param("deepseek_v3", 4, {}, [*_BATCHES, _gap], marks=pytest.mark.slow),
        pytest.param("granitemoe", 4, {"micro_batches": 2}, _BATCHES, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients_are_one_processs(run_ranks, family, cp_size, options, runs):
    run_ranks(4, _contract, family, cp_size, options, runs)


def _with_peers(device, options):
    model, stock = _pair("qwen3_moe", 2, {"num_hidden_layers": 1}, **options)
    reused, count = [], options.get("micro_batches", 1)

    def noting(function):
        return lambda tensor: reused.append(function(tensor)) or reused[-1]

    with (
        mock.patch.object(fused, "may_overwrite", noting(fused.may_overwrite)),
        mock.patch.object(fused_grad, "owns_rows", noting(fused_grad.owns_rows)),
    ):
        compare(model, stock, 2, _uneven)
    assert reused == [True] * 2 * count  # the rows that arrived hold the results, forward and backward
    enable_activation_checkpointing(model, use_reentrant=False)
    with mock.patch.object(fused, "combine_into", wraps=fused.combine_into) as summed:
        compare(model, stock, 2, _uneven)
    assert summed.call_count == 2 * count - 1  # the recomputation stops before the last sum


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("options", [{}, {"spare_slots": 1, "micro_batches": 2}], ids=str)
def test_over_peer_memory(run_with_peers, options):
    run_with_peers(2, _with_peers, options)


def _rows_at_the_peak(device, options, checkpoints):
    """Whether the rows that arrived still take memory when backward makes a row for each pair."""
    settings = {"num_hidden_layers": 1, "moe_intermediate_size": 8, "num_experts": 4}  # the rows are larger
    (model, stock), arrived, alive = _pair("qwen3_moe", 2, settings, **options), [], []
    if checkpoints:
        enable_activation_checkpointing(model, use_reentrant=False)
    gemm, linear = fused_grad.GroupedGemm, fused_grad.linear

    def note_rows(x, *others, **named):
        arrived.append(weakref.ref(x.untyped_storage()))
        return gemm(x, *others, **named)

    def note_peak(last):
        gc.collect()  # the interpreter leaves a kernel's arguments in cycles
        alive.append(arrived[0]() is not None)
        return linear(last)

    with mock.patch.multiple(fused_grad, GroupedGemm=note_rows, linear=note_peak):
        compare(model, stock, 2, lambda model, *_: with_labels(model, tokens(0, 28)))
    return alive


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(("options", "checkpoints"), [({}, False), ({}, True), ({"spare_slots": 1}, True)], ids=str)
def test_backward_frees_the_rows_that_arrived_before_its_peak(run_with_peers, options, checkpoints):
    assert run_with_peers(2, _rows_at_the_peak, options, checkpoints) == [[False]] * 2


def _counted(model, group, rank):
    with FlopCounterMode(display=False):
        return _uneven(model, group, rank)


@pytest.mark.slow_on_cpu
def test_over_peer_memory_under_a_dispatch_mode(run_with_peers):
    run_with_peers(2, _contract, "qwen3_moe", 2, {}, [_counted], {"num_hidden_layers": 1, "num_key_value_heads": 4})


@pytest.mark.slow
def test_key_heads_that_neither_divide_the_ranks_nor_are_divided_by_them(run_ranks):
    run_ranks(
        4, _contract, "qwen3_moe", 4, {}, [_uneven, _padding], {"num_attention_heads": 12, "num_key_value_heads": 3}
    )


@pytest.mark.slow
def test_rope_that_depends_on_the_whole_length(run_ranks):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
    run_ranks(4, _contract, "qwen3_moe", 4, {}, [_uneven], rope | {"max_position_embeddings": 4})


def _in_bf16(device, family, settings, packs):
    """Every token takes every expert, so that rounding changes no choice."""
    settings = HEADS | settings | {"num_experts_per_tok": 8, "num_hidden_layers": 2}
    model, stock = (tiny_model(family, **settings).train().bfloat16() for _ in range(2))
    model, stock, ids = ep_moe.parallelize(model, cp_size=4), stock.float(), tokens(0, 131)
    for inputs in ({}, padded(ids, (0, 70), (9, 131)), *[packed([40, 91], [100, 1, 30])] * packs):
        compare(model, stock, 4, lambda model, *_, inputs=inputs: with_labels(model, ids, **inputs), 0.06)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    ("family", "settings", "packs"),
    [
        ("qwen3_moe", {"head_dim": 64}, True),
        ("gpt_oss", {"head_dim": 64, "sliding_window": 16}, False),
        ("deepseek_v3", {"num_key_value_heads": 4, "topk_group": 4}, True),
    ],
)
def test_the_kernels_of_16_bits(run_ranks, family, settings, packs):
    run_ranks(4, _in_bf16, family, settings, packs)


def _one_expert(device):
    def build():
        model = tiny_model("deepseek_v3", num_attention_heads=4, num_key_value_heads=4, num_experts_per_tok=1)
        for layer in model.model.layers[1:]:
            layer.mlp.gate.e_score_correction_bias[5], layer.mlp.gate.norm_topk_prob = 10, False
        return model.train()

    for cp_size in (2, 4):
        compare(model := ep_moe.parallelize(build(), cp_size=cp_size), build(), cp_size, _uneven)
        assert ep_moe.expert_load(model).tolist() == [[0] * 5 + [22 if cp_size == 4 else 46, 0, 0]] * 2


def test_all_tokens_on_one_expert(run_ranks):
    run_ranks(4, _one_expert)


def _checkpointed(device, options, lora):
    model, stock = _pair("qwen3_moe", 2)
    if lora:
        model, stock = (fill_adapters(ep_moe.add_lora(each, 4, targets="all")) for each in (model, stock))
    if options:
        enable_activation_checkpointing(model, **options)
    compare(model, stock, 2, _two_passes)


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({"use_reentrant": False}, True),
        slow_on_cpu({"use_reentrant": False, "context_fn": ep_moe.selective_checkpoint_contexts}, False),
        pytest.param({"use_reentrant": True}, False, marks=pytest.mark.slow),
        pytest.param(None, True, marks=pytest.mark.slow),
    ],
)
def test_activation_checkpointing_and_lora(run_ranks, options, lora):
    run_ranks(4, _checkpointed, options, lora)


def _routing(model, group, rank, replayed=None):
    ids = tokens(group, 11)
    inputs = padded(ids, (0, 11), (0, 4 + group))
    with ep_moe.record_routing(model) as record:
        if replayed is None:
            loss = with_labels(model, ids, **inputs)["loss"]
        else:
            with ep_moe.replay_routing(model, replayed):
                loss = with_labels(model, ids, **inputs)["loss"]
    balance, z = ep_moe.aux_loss(model), ep_moe.router_z_loss(model)
    return {"loss": loss + balance + z, "balance": balance, "z": z, "ids": record.ids.sort().values}


def _balance(device, cp_size, capacity, replays):
    """The oracle is one process with the same trackers, which tests/training compares with loops."""
    model, stock = (ep_moe.set_capacity(each, capacity) for each in _pair("qwen3_moe", cp_size))
    enable_activation_checkpointing(model, use_reentrant=False)
    choices = torch.rand(2, 2, 11, 8, generator=torch.Generator().manual_seed(0)).topk(3).indices
    run = functools.partial(_routing, replayed=choices if replays else None)
    compare(model, stock, cp_size, run)
    ep_moe.reset_load(stock)
    for group in range(4 // cp_size):
        run(stock, group, 0)
    assert ep_moe.expert_load(model).cpu().equal(ep_moe.expert_load(stock))
    assert ep_moe.dropped_tokens(model).cpu().equal(dropped := ep_moe.dropped_tokens(stock))
    assert dropped.all() == (capacity is not None)


@pytest.mark.parametrize(
    ("cp_size", "capacity", "replays"),
    [
        (4, 1.0, False),
        pytest.param(2, None, True, marks=pytest.mark.slow),
        pytest.param(2, 0.7, True, marks=pytest.mark.slow),
    ],
)
def test_balancing_losses_load_capacity_and_records(run_ranks, cp_size, capacity, replays):
    run_ranks(4, _balance, cp_size, capacity, replays)


def _evaluation(device):
    model, stock = (each.eval() for each in _pair("qwen3_moe", 2))
    ids = tokens(dist.get_rank() // 2, 7)
    with torch.no_grad():
        out, expected = model(ids.to(device), labels=ids.to(device)), stock(ids, labels=ids)
        assert_match({"loss": out.loss.cpu()}, {"loss": expected.loss})
        if dist.get_rank() == 1:  # alone
            assert_match({"logits": out.logits.cpu()}, {"logits": expected.logits})
        with pytest.raises(ValueError, match="leaves it empty"):
            model(ids[:, :1].to(device), past_key_values=out.past_key_values)
    own, options = tokens(dist.get_rank(), 5), {"max_new_tokens": 2, "min_new_tokens": 2}
    assert model.generate(own.to(device), **options).cpu().equal(stock.generate(own, **options))


@pytest.mark.slow
def test_evaluation_is_split_and_generation_is_not(run_ranks):
    run_ranks(4, _evaluation)


def _kept_bytes(model, ids, **inputs):
    """Of each storage that backward needs. FSDP2 has emptied those of the weights."""
    storages = set()

    def note(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = with_labels(model, ids, **inputs)["loss"]
    sizes = [storage.nbytes() for storage in storages]
    loss.backward()
    return sizes


def _memory(device):
    # Each token goes to every rank, whose experts are as narrow as to make those rows a large part.
    settings, ids = (
        {"moe_intermediate_size": 8, "num_key_value_heads": 4, "num_experts_per_tok": 8},
        tokens(0, 1024, rows=1),
    )
    split, whole = (_pair("qwen3_moe", size, settings, ep_size=size)[0] for size in (4, 1))
    # The weights and the head's gradient do not grow with the length.
    ours, theirs = (sum(_kept_bytes(each, ids)) - sum(_kept_bytes(each, ids[:, :512])) for each in (split, whole))
    assert ours < 0.3 * theirs, ours / theirs
    for inputs in ({}, packed([300, 724]), padded(ids, (100, 900))):
        assert max(_kept_bytes(split, ids, **inputs)) < 1024 * 48 * 4, inputs
    enable_activation_checkpointing(split, use_reentrant=False)
    assert max(_kept_bytes(split, ids)) < 1024 * 48 * 4


@pytest.mark.slow
def test_a_rank_keeps_a_quarter_and_nothing_of_the_whole_sequence(run_ranks):
    run_ranks(4, _memory)


class _Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x.roll(1, 1))


def _refusals(device):
    rank, stock = dist.get_rank(), tiny_model("qwen3_moe", **HEADS)
    for model, options, message in [
        (stock, {"cp_size": 3}, r"cp_size is 3, expected a divisor of the number of ranks \(4\)"),
        (stock, {"cp_size": 0}, "cp_size is 0"),
        (stock, {"cp_size": 1 + rank % 2}, "cp_size is 1 on rank 0 but 2 on rank 1"),
        (stock, {"cp_size": 2, "exact": True}, "cp_size is 2, but exact=True"),
        (tiny_model("qwen3_moe"), {"cp_size": 4}, "has 2 attention heads"),
        (Net(), {"cp_size": 2}, "Net holds no transformers model"),
    ]:
        with pytest.raises(ValueError, match=message):
            ep_moe.parallelize(model, **options)

    model, ids = ep_moe.parallelize(copy.deepcopy(stock).train(), cp_size=2), tokens(0, 6)
    for inputs, message in [
        ({"input_ids": tokens(int(rank == 3), 6)}, "the same batch.* starts at rank 2: .*input_ids"),
        ({"input_ids": ids[:, : 5 + rank % 2]}, r"input_ids \[2, 5\].* input_ids \[2, 6\]"),
        ({"input_ids": ids, "labels": ids.roll(int(rank == 1))}, "the same batch.*labels"),
        ({"input_ids": ids, "use_cache": True}, "a pass with a cache is not split"),
        ({"input_ids": ids, "output_attentions": rank == 2}, "output_attentions is set"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**on(model, **inputs))
    compare(model, stock.train(), 2, _uneven)

    out = model(**on(model, input_ids=ids, labels=ids))
    with pytest.raises(RuntimeError, match="where rank 0 has a balancing loss"):
        ep_moe.aux_loss(model) if rank == 0 else out.loss.backward()
    model.model.layers[0].self_attn.o_proj = _Shifted(64, 48)
    with pytest.raises(ValueError, match="a layer holds a _Shifted"):
        model(**on(model, input_ids=ids))


def test_what_cannot_be_right_is_refused_on_all_ranks(run_ranks):
    run_ranks(4, _refusals)
