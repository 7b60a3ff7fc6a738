"""The gradient contract where ranks use different parameters, and where the parameters change after `parallelize`."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

import ep_moe
from ep_moe import parallelize
from tests.families import tiny_family
from tests.multigpu.integrations.test_deepspeed import _engine, _held_here
from tests.multigpu.parallel.test_static_gpu import never_waiting
from tests.tiny_models import VOCAB, tiny_model
from tests.training.models import (
    HIDDEN,
    Block,
    Net,
    adamw,
    assert_equal,
    assert_match,
    batch,
    build,
    gathered,
    loss_of,
    mean_loss,
    own_loss,
    sgd,
    weights_of,
)

TASKS = 5  # no rank ever takes the last


class TaskBlock(Block):
    def __init__(self, experts):
        super().__init__(experts)
        self.extras = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(TASKS))

    def forward(self, x, task):
        return super().forward(x + self.extras[task](x) if task else x)


class Tasks(nn.Module):
    """Each task has a head. All but the first also have a layer before the blocks, and one in each."""

    def __init__(self, experts=4, reentrant=None, head_dtype=torch.float32, all_heads=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.stems = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(TASKS))
        self.blocks = nn.ModuleList(TaskBlock(experts) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, 7, dtype=head_dtype) for _ in range(TASKS))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.reentrant, self.all_heads = reentrant, all_heads

    def forward(self, ids, task):
        x = self.stems[task](self.embed(ids)) if task else self.embed(ids)
        for block in self.blocks:
            x = block(x, task) if self.reentrant is None else checkpoint(block, x, task, use_reentrant=self.reentrant)
        x = (x * self.scale if task else x).to(self.heads[0].weight.dtype)
        return [head(x) if self.all_heads or other == task else None for other, head in enumerate(self.heads)]


def _task_loss(model, rank, device, task, micro=0):
    return model(batch(rank, micro, device=device), task)[task].float().square().mean()


def _gradients(model):
    return {name: gathered(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def _mesh(device, shape):
    return init_device_mesh(device.type, shape)


def _one_task_each(device, shape, options, trained=None):
    rank, world, stock, model = dist.get_rank(), dist.get_world_size(), Tasks(**options), Tasks(**options)
    for name, parameter in [*stock.named_parameters(), *model.named_parameters()]:
        parameter.requires_grad = trained is None or trained in name or "heads" in name
    parallelize(model, mesh=_mesh(device, shape))
    for step in range(2):  # in the second, other parameters go unused
        model.zero_grad(), stock.zero_grad()
        _task_loss(model, rank, device, (rank + step) % 4).backward()
        sum(_task_loss(stock, other, "cpu", (other + step) % 4) / world for other in range(world)).backward()
        assert_match(_gradients(model), _gradients(stock))
        assert model.heads[-1].weight.grad is None
    adamw(model.parameters(), foreach=True).step()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2), {}),
        ((2, 1), {"all_heads": True}),
        ((1, 2), {"reentrant": False}),
        ((2, 2), {"reentrant": True}),
        ((2, 1, 2), {}),
        ((1, 2), {"head_dtype": torch.float64}),
    ],
)
def test_parameters_that_only_some_ranks_use(run_ranks, shape, options):
    run_ranks(torch.Size(shape).numel(), _one_task_each, shape, options)


@pytest.mark.parametrize(
    ("shape", "trained", "reentrant"), [((1, 2), "stems", None), ((2, 1), "stems", False), ((2, 1), "extras", False)]
)
def test_a_frozen_model_that_needs_a_gradient_on_only_some_ranks(run_ranks, shape, trained, reentrant):
    run_ranks(2, _one_task_each, shape, {"reentrant": reentrant}, trained)


def _accumulate(device, shape, switch, mixed):
    """With two experts all are chosen, so rounding cannot change the routing."""
    rank, stock = dist.get_rank(), Tasks(experts=2)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else None
    model = parallelize(Tasks(experts=2), mesh=_mesh(device, shape), mp_policy=policy)
    for micro, tasks in enumerate([(1, 1), (0, 2), (3, 0)]):
        if switch:
            getattr(model, switch)(micro == 2)
        _task_loss(model, rank, device, tasks[rank], micro).backward()
        sum(_task_loss(stock, other, "cpu", task, micro) / 2 for other, task in enumerate(tasks)).backward()
    assert_match(_gradients(model), _gradients(stock), 3e-2 if mixed else 1e-5)


@pytest.mark.parametrize(
    ("shape", "switch", "mixed"),
    [
        ((1, 2), None, False),
        ((1, 2), "set_requires_gradient_sync", False),
        ((1, 2), "set_requires_gradient_sync", True),
        ((2, 1, 1), "set_requires_all_reduce", False),
        ((2, 1), "set_reshard_after_backward", False),
    ],
)
def test_other_parameters_in_each_micro_batch(run_ranks, shape, switch, mixed):
    run_ranks(2, _accumulate, shape, switch, mixed)


class _Exits(Net):
    def forward(self, ids):
        first = self.blocks[0](self.embed(ids))
        return self.head(first), self.head(self.blocks[1](first))


def _different_layers(device):
    rank, ids = dist.get_rank(), batch(dist.get_rank(), device=device)
    with pytest.raises(RuntimeError, match=r"loss must reach the same layers: .* nothing, rank 1 has blocks\.1"):
        parallelize(_Exits())(ids)[rank].sum().backward()
    parts = parallelize(nn.ModuleDict({"block": Block(4), "a": nn.Linear(HIDDEN, 2), "b": nn.Linear(HIDDEN, 2)}))
    with pytest.raises(RuntimeError, match="has a forward pass of a, rank 1 has a forward pass of b"):
        parts["ab"[rank]](parts["block"](torch.ones(3, HIDDEN, device=device)))
    model = parallelize(Net())
    model.head.bias.requires_grad = rank == 0
    with pytest.raises(RuntimeError, match=r"train the same parameters: where rank 0 has head\.bias"):
        model(ids)


def test_ranks_that_cannot_share_a_pass_all_raise(run_ranks):
    run_ranks(2, _different_layers)


def _different_members(device, ep_size):
    first = dist.get_rank() == 0
    for others, theirs in [((1,), "a call of blocks.1"), ((), "the end of the model")]:
        model = parallelize(_Looped(experts=6), ep_size=ep_size)
        model.order = (0, 1)
        own_loss(model, device).backward()
        model.order = (0, 0) if first else (0, *others)
        with pytest.raises(RuntimeError, match=f"rank 0 has a call of blocks.0, rank 1 has {theirs}"):
            own_loss(model, device)
    model = _Looped(experts=6)
    model.a, model.b = model._modules.pop("blocks")
    model.blocks, model.order = [model.a, model.b], [int(first)]  # no module lists them
    with pytest.raises((RuntimeError, ValueError), match=r"b\.moe\.experts.* a\.moe\.experts|in different layers"):
        own_loss(parallelize(model, ep_size=ep_size), device)


@pytest.mark.parametrize(("world", "ep_size"), [(2, 1), (3, 3)])
def test_ranks_that_call_different_layers_all_raise(run_ranks, world, ep_size):
    run_ranks(world, _different_members, ep_size)


def _tasks_under_deepspeed(device, stage, reentrant):
    from deepspeed.utils import safe_get_full_grad

    rank, stock, model = dist.get_rank(), Tasks(), Tasks(reentrant=reentrant)
    if reentrant:  # only the recomputed blocks differ
        model.heads, model.stems = (nn.ModuleList([parts[0]] * TASKS) for parts in (model.heads, model.stems))
    engine = _engine(model, 2, stage, optimizer=sgd)
    loss = _task_loss(engine, rank, device, rank + 1)
    if stage:
        with pytest.raises(RuntimeError, match=r"ZeRO 1 and 2 need every rank to use the same .*(extras|stems)"):
            engine.backward(loss)
        return
    engine.backward(loss)
    sum(_task_loss(stock, other, "cpu", other + 1) / 2 for other in range(2)).backward()
    expected = _held_here(model, _gradients(stock))
    assert_match({name: safe_get_full_grad(model.get_parameter(name)).cpu() for name in expected}, expected)


@pytest.mark.parametrize(("stage", "reentrant"), [(0, None), (1, None), (2, None), (2, True)])
def test_under_deepspeed_they_are_right_or_refused(run_ranks, stage, reentrant):
    pytest.importorskip("deepspeed")
    run_ranks(2, _tasks_under_deepspeed, stage, reentrant)


class _TwoOrders(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks[:: -1 if dist.get_rank() else 1]:
            x = block.moe.shared(x)
        return {"logits": self.head(self.blocks[0].moe.experts(x[0], ids[0, :, None] % 4, x[0, :, :1])[None])}


def _order_under_deepspeed(device):
    engine = _engine(_TwoOrders(), 2, 2, optimizer=sgd)
    with pytest.raises(RuntimeError, match=r"in one order.* has blocks\.1\.moe\.shared\.weight, rank 1 has blocks\.0"):
        engine.backward(engine(batch(0, device=device))["logits"].sum())


def test_zero_2_refuses_the_same_parameters_in_another_order(run_ranks):
    pytest.importorskip("deepspeed")
    run_ranks(2, _order_under_deepspeed)


def _late_under_deepspeed(device):
    model = Net()
    model.head.requires_grad_(False)
    engine = _engine(model, 2, 1, optimizer=sgd)
    model.head.requires_grad_()
    with pytest.raises(RuntimeError, match=r"head\.weight was added or unfrozen after deepspeed\.initialize"):
        own_loss(engine, device)
    optimizer = sgd((model := Net()).parameters())
    with pytest.raises(ValueError, match="build it after add_lora"):
        _engine(ep_moe.add_lora(model, 2), 2, 0, optimizer=optimizer)


def test_deepspeed_refuses_parameters_that_it_would_not_train(run_ranks):
    pytest.importorskip("deepspeed")
    run_ranks(2, _late_under_deepspeed)


def _with_peft(device, folder, ep_size):
    import peft

    def adapted(model, seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, model = adapted(build("qwen3_moe"), 0), ep_moe.from_pretrained(folder, ep_size=ep_size)
    early = sgd(model.parameters())
    model.gradient_checkpointing_enable()
    model = adapted(model, dist.get_rank())
    if model.model.model.layers[0].self_attn.q_proj.out_features != 32:  # an older PEFT
        with pytest.raises(ValueError, match="q_proj for one rank's shard: upgrade"):
            own_loss(model, device)
        return None
    optimizers = [sgd(each.parameters()) for each in (model, stock)]
    for step in range(2):
        model.zero_grad(), stock.zero_grad()
        for micro in range(2):
            (own_loss(model, device, step, micro) / 2).backward()
        mean_loss(stock, dist.get_world_size(), step, micro_batches=2).backward()
        assert_match(_gradients(model), _gradients(stock))
        norms = [ep_moe.clip_grad_norm_(each.parameters(), 0.1).item() for each in (model, stock)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-5)
        for optimizer in optimizers:
            optimizer.step()
    with pytest.raises(RuntimeError, match="none of its adapters"):
        early.step()
    return {name: weight.tolist() for name, weight in weights_of(model).items() if "lora" in name}


@pytest.mark.parametrize("ep_size", [1, 2])
def test_peft_after_from_pretrained(run_ranks, tmp_path, ep_size):
    pytest.importorskip("peft")
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    first, second = run_ranks(2, _with_peft, tmp_path, ep_size)
    if first is None:
        pytest.skip("this PEFT cannot adapt a split layer, and is refused")
    assert first == second and len(first) == 8


def _peft_refusals(device):
    import peft

    for config, error, message in [
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), ValueError, "modules_to_save"),
        (peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]), ValueError, "add_lora"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), RuntimeError, "drift.*prompt_encoder"),
    ]:
        model = peft.get_peft_model(parallelize(build("qwen3_moe")), config).to(device)
        with pytest.raises(error, match=message):
            own_loss(model, device).backward()
            sgd([parameter for parameter in model.parameters() if parameter.requires_grad]).step()


def test_what_peft_adds_and_we_cannot_average_is_refused(run_ranks):
    pytest.importorskip("peft")
    run_ranks(2, _peft_refusals)


def _added_and_unfrozen(device, mixed):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else None
    stock, model = Net(experts=2), Net(experts=2).requires_grad_(False)
    model.head.requires_grad_()
    own_loss(parallelize(model, mp_policy=policy), device).backward()
    model.requires_grad_().zero_grad()
    for each, seed in ((model, dist.get_rank()), (stock, 0)):
        torch.manual_seed(seed)
        each.shift = nn.Parameter(torch.randn(VOCAB))
        each.register_forward_hook(lambda each, args, out: {"logits": out["logits"] + each.shift})
    own_loss(model, device).backward()
    mean_loss(stock, 2).backward()
    assert_match(_gradients(model), _gradients(stock), 3e-2 if mixed else 1e-5)
    with pytest.raises(RuntimeError, match="a group of their own"):
        adamw(model.parameters(), foreach=True).step()
    adamw(model.parameters()).step()
    return model.shift.tolist()


@pytest.mark.parametrize("mixed", [False, True])
def test_parameters_that_are_added_or_unfrozen_later(run_ranks, mixed):
    first, second = run_ranks(2, _added_and_unfrozen, mixed)
    assert first == second


def _beside_the_model(device):
    model = parallelize(Net())
    for averaged in (True, False):
        scale = nn.Parameter(torch.ones(1, device=device))
        (own_loss(model, device) * scale).sum().backward()
        optimizer = sgd([{"params": model.parameters()}, {"params": [scale]}])
        if averaged:
            dist.all_reduce(scale.grad)
            optimizer.step()
            assert scale.item() < 0
        else:
            before = weights_of(model)
            with pytest.raises(RuntimeError, match="would drift apart"):
                optimizer.step()
            assert_equal(weights_of(model), before)
    model.head.bias = nn.Parameter(torch.zeros(VOCAB, device=device))
    with pytest.raises(ValueError, match=r"head\.bias has replaced one that is already split"):
        own_loss(model, device)


def test_parameters_that_nothing_would_average(run_ranks):
    run_ranks(2, _beside_the_model)


def _optimizer_before_lora(device):
    model = parallelize(Net())
    early = sgd(model.parameters())
    ep_moe.add_lora(model, 2)
    for unfrozen in (False, True):
        model.head.requires_grad_(unfrozen)
        own_loss(model, device).backward()
        with pytest.raises(RuntimeError, match="build it after add_lora"):
            early.step()
    before = weights_of(model)
    own = sgd([parameter for name, parameter in model.named_parameters() if "lora" in name])
    early.step(), own.step()
    return sorted({name.split(".")[-1] for name, now in weights_of(model).items() if not now.equal(before[name])})


def test_an_optimizer_built_before_add_lora(run_ranks):
    assert run_ranks(2, _optimizer_before_lora) == [["bias", "down_b", "gate_up_b", "weight"]] * 2


class _Looped(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for index in self.order:
            x = self.blocks[index](x)
        return {"logits": self.head(x)}


def _layer_twice(device, ep_size):
    looped, unrolled = _Looped(), _Looped()
    looped.order, unrolled.order = (0, 1, 0), (0, 1, 2)
    unrolled.blocks.append(copy.deepcopy(unrolled.blocks[0]))
    for mine, theirs in zip(unrolled.blocks[2].modules(), unrolled.blocks[0].modules(), strict=True):
        mine._parameters.update(theirs._parameters)
    parallelize(looped, ep_size=ep_size)
    for step in range(2):
        (own_loss(looped, device, step) + ep_moe.aux_loss(looped)).backward()
        for rank in range(2):
            ((loss_of(unrolled, batch(rank, step, 0)) + ep_moe.aux_loss(unrolled)) / 2).backward()
    assert_match(_gradients(looped), _gradients(unrolled))


@pytest.mark.parametrize("ep_size", [1, 2])
def test_a_layer_that_runs_twice(run_ranks, ep_size):
    run_ranks(2, _layer_twice, ep_size)


def _recomputed_twice(device, ep_size, reentrant):
    stock, model = Net(), parallelize(Net(reentrant=reentrant), ep_size=ep_size)
    optimizers = [sgd(each.parameters()) for each in (model, stock)]
    for step in range(2):
        model.zero_grad(), stock.zero_grad()
        (sum(own_loss(model, device, step, micro) for micro in range(2)) / 2).backward()
        mean_loss(stock, 2, step, micro_batches=2).backward()
        assert_match(_gradients(model), _gradients(stock))
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(("ep_size", "reentrant"), [(1, True), (2, True), (1, False)])
def test_two_checkpointed_forward_passes_under_one_loss(run_ranks, ep_size, reentrant):
    run_ranks(2, _recomputed_twice, ep_size, reentrant)


def _dropped_after_a_failure(device):
    model, ids = parallelize(build("qwen3_moe")), batch(0, device=device)
    model.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="batch_size"):
        model(ids, labels=ids[:, :2])
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect(), gc.collect()
    return weight() is None


def test_a_model_is_freed_after_a_forward_pass_that_failed(run_ranks):
    assert run_ranks(2, _dropped_after_a_failure) == [True, True]


def _dropped(device, name, options, backward, ep_size):
    model = parallelize(build(name, **options), ep_size=ep_size)
    if name != "ours" and backward:
        model.gradient_checkpointing_enable()
    optimizer, loss = adamw(model.parameters()), own_loss(model, device)
    if backward:
        (loss if options else loss + ep_moe.aux_loss(model)).backward()
        optimizer.step()
    held = [model, *model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]
    alive = [weakref.ref(each) for each in held]
    del model, optimizer, loss, held
    gc.collect(), gc.collect()
    return sum(each() is not None for each in alive)


@pytest.mark.parametrize(
    ("name", "options", "backward", "ep_size"),
    [
        ("ours", {}, True, 2),
        ("ours", {"reentrant": True}, True, 1),
        ("qwen3_moe", {}, True, 2),
        ("qwen3_moe", {}, False, 1),
    ],
)
def test_a_dropped_model_is_freed(run_ranks, name, options, backward, ep_size):
    assert run_ranks(2, _dropped, name, options, backward, ep_size) == [0, 0]


def _packed(device):
    rank, stock, model = dist.get_rank(), tiny_family("qwen3_moe"), parallelize(tiny_family("qwen3_moe"))
    ids, positions = torch.arange(1, 9)[None] + rank, torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    alone = {"logits": torch.cat([stock(part).logits for part in ids.split([3, 5], 1)], 1)}
    ids, positions, ones = ids.to(device), positions.to(device), torch.ones_like(ids, device=device)
    for inputs in ({}, {"attention_mask": ones}):  # either keeps transformers from looking for documents
        assert_match({"logits": model(ids, position_ids=positions, **inputs).logits.cpu()}, alone)
    for inputs, message in [({"use_cache": True}, "use_cache=False"), ({"attention_mask": ids < 8}, "routing_mask")]:
        with pytest.raises(ValueError, match=message):
            model(ids, position_ids=positions, **inputs)

    model = parallelize(tiny_family("qwen3_next"))
    with pytest.raises(ValueError, match=r"qwen3_next with sdpa attention .* \(on rank 1\)"):
        model(ids, position_ids=positions if rank else None)
    padded = torch.tensor([[0, 0, 1, 2, 3, 4, 0, 0]], device=device)
    model(ids, position_ids=padded, attention_mask=torch.tensor([[0, 1, 1, 1, 1, 1, 0, 0]], device=device))
    ids = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 7]])
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    expected = tiny_family("qwen3_next").generate(ids, attention_mask=ids.sign(), **options)
    assert model.generate(ids.to(device), attention_mask=ids.sign().to(device), **options).cpu().equal(expected)
    with pytest.raises(ValueError, match="a row of its own"):
        model(padded, position_ids=positions, attention_mask=torch.zeros(1, 1, 8, 8, device=device))


def test_packed_rows_are_kept_apart_or_refused_on_all_ranks(run_ranks):
    run_ranks(2, _packed)


def _never_waits(device):
    model = parallelize(Tasks(head_dtype=torch.float64), max_tokens=16)
    ids, task = batch(dist.get_rank(), device=device), dist.get_rank()

    def step():
        (model(ids, task)[task].square().mean() + ep_moe.aux_loss(model)).backward()
        ep_moe.clip_grad_norm_(model.parameters(), 1.0)

    step(), step()
    with never_waiting():
        step()
    return model.heads[1 - task].weight.grad is not None


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(run_ranks):
    assert run_ranks(2, _never_waits) == [True, True]
