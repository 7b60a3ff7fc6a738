"""LoRA on packed experts: against stock transformers on the same checkpoint, and against the widened copy."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe.cli.loading import read_config
from ep_moe.hf import origin, packed_slices
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.packed_experts import packed_format
from ep_moe.parallel.dtensor import local_tensor
from ep_moe.trainer.flops import ModelFlops
from tests.kernels.test_gpu import no_host_sync
from tests.marks import slow_on_cpu
from tests.models.test_published_quantized import save_published
from tests.multigpu.training.test_hf_trainer import _trainer
from tests.tiny_models import tiny_config
from tests.training.export.folders import assert_same_bits, settings, stored
from tests.training.models import (
    adamw,
    assert_equal,
    assert_match,
    batch,
    fill_adapters,
    gradients_of,
    mean_loss,
    own_loss,
    weights_of,
)
from tests.training.quantized_checkpoints import (
    SIZES,
    save_fp8,
    save_int4,
    save_int4_by_hand,
    save_mxfp4,
    save_nvfp4,
    save_plain,
    stock_dequantized,
    write,
)

SAVE = {"fp8": save_fp8, "mxfp4": save_mxfp4, "int4": save_int4_by_hand, "kimi": save_int4, "plain": save_plain}
SAVE["nvfp4"] = save_nvfp4
FP32 = {"dtype": torch.float32}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    saved = {}

    def folder_of(kind):
        if kind not in saved:
            saved[kind] = SAVE[kind](tmp_path_factory.mktemp(kind))
        return saved[kind]

    return folder_of


def _logits(model, device="cpu"):
    with torch.no_grad():
        return {"logits": model(batch(dist.get_rank(), device=device)).logits.cpu()}


def _adapted(model):
    return fill_adapters(ep_moe.add_lora(model, 4, alpha=8, targets="all"))


def _load(path, **options):
    auto = transformers.AutoModelForImageTextToText if "text_config" in settings(path) else None
    return (auto or transformers.AutoModelForCausalLM).from_pretrained(path, experts_implementation="eager", **options)


def _as_published(device, folder, format, ep_size):
    stock, world = stock_dequantized(folder), dist.get_world_size()
    wide = ep_moe.from_pretrained(folder, ep_size=ep_size, dequantize=True, **FP32)
    assert_equal(weights_of(wide), weights_of(stock))
    assert packed_format(wide) is None and all(parameter.requires_grad for parameter in wide.parameters())

    model = ep_moe.from_pretrained(folder, ep_size=ep_size, **FP32)
    assert packed_format(model) == format and "quantization_config" not in str(model.config.to_dict())
    matrices = [p for name, p in model.named_parameters() if ".experts." in name and not name.endswith("bias")]
    count = sum(
        p.numel()
        for name, p in stock.named_parameters()
        if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    )
    bits = {"fp8": 8 + 32 / 128**2, "mxfp4": 4.25, "nvfp4": 4.75, "int4": 5}[format]
    assert sum(local_tensor(p).nbytes for p in matrices) <= count * bits / 8 / ep_size
    assert_match(_logits(model, device), _logits(stock.train()), 2e-5)

    own_loss(_adapted(model), device).backward()
    mean_loss(_adapted(stock), world).backward()
    assert_match(gradients_of(model), gradients_of(stock), 1e-4)


@pytest.mark.parametrize(
    ("format", "world", "ep_size"),
    [
        ("fp8", 2, 2),
        ("mxfp4", 2, 2),
        ("int4", 2, 2),
        slow_on_cpu("nvfp4", 2, 2),
        slow("mxfp4", 2, 1),
        slow("mxfp4", 1, 1),
        slow("fp8", 4, 2),
    ],
)
def test_logits_and_gradients_equal_those_of_the_stock_widened_model(run_ranks, checkpoint, format, world, ep_size):
    run_ranks(world, _as_published, checkpoint(format), format, ep_size)


@pytest.mark.slow
def test_kimi_as_compressed_tensors_packs_it(run_ranks, checkpoint, tmp_path):
    run_ranks(2, _as_published, checkpoint("kimi"), "int4", 2)
    run_ranks(2, _exports, checkpoint("kimi"), tmp_path)
    published = {key.removesuffix("_packed") for key in stored(checkpoint("kimi"))}
    assert set(stored(tmp_path / "merged")) == {key for key in published if not key.endswith(("_scale", "_shape"))}


def _kimi_k2(device, folder, out):
    model = _adapted(ep_moe.from_pretrained(folder, **FP32))
    assert packed_format(model) == "fp8"
    ep_moe.export_pretrained(model, out)
    assert_match(_logits(_load(out)), _logits(model, device), 1e-4)
    assert ep_moe.from_pretrained(folder, num_experts_per_tok=1).config.num_experts_per_tok == 1


@pytest.mark.slow
def test_kimi_k2_trains_and_exports_without_its_code(run_ranks, tmp_path):
    folder = save_fp8(tmp_path / "base", "deepseek_v3")
    remote = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}
    (folder / "config.json").write_text(json.dumps(settings(folder) | remote))
    (folder / "code.py").write_text("raise SystemExit('the model ran its own code')")
    assert read_config(str(folder)).model_type == "deepseek_v3"
    run_ranks(2, _kimi_k2, folder, tmp_path / "out")


def _mixed_precision(device, folder, expected):
    model = ep_moe.from_pretrained(folder, **FP32)
    assert packed_format(model) == "nvfp4"
    assert_match(_logits(model, device), {"logits": expected[dist.get_rank()]}, 1e-4)


@pytest.mark.slow_on_cpu
def test_qwen3_6_in_nvfp4_and_fp8(run_ranks, tmp_path):
    wide = save_published(tmp_path, "Qwen3.6-35B-A3B-NVFP4")
    run_ranks(2, _mixed_precision, tmp_path, [wide(batch(rank)).logits.detach() for rank in range(2)])


def _rotates_half(device, folder, spelled_out, out):
    expected = _logits(_load(spelled_out, **FP32))
    model = ep_moe.from_pretrained(folder, **FP32)
    assert_match(_logits(model, device), expected, 2e-5)
    ep_moe.export_pretrained(model, out)
    assert_match(_logits(_load(out)), expected, 2e-5)


def test_minimax_rotates_only_its_rotary_dim(run_ranks, tmp_path):
    folder, spelled_out = (save_plain(tmp_path / name, "minimax_m2") for name in ("published", "spelled out"))
    config = {key: value for key, value in settings(folder).items() if not key.startswith(("rope", "partial_rot"))}
    write(folder, stored(folder), config | {"rope_theta": 5e6, "rotary_dim": 8})
    rope = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    write(spelled_out, stored(folder), config | {"rope_parameters": rope})
    run_ranks(1, _rotates_half, folder, spelled_out, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "minimax_m2"])
def test_other_families_in_fp8(run_ranks, tmp_path, family):
    run_ranks(2, _as_published, save_fp8(tmp_path, family), "fp8", 2)


def _packed_while_loading(device, folder, format, out):
    model = ep_moe.from_pretrained(folder, quantize=format, **FP32)
    ep_moe.export_pretrained(model, out)
    widened, plain = _load(out), weights_of(_load(folder, **FP32))
    for name, weight in weights_of(widened).items():
        error = (weight - plain[name]).norm() / plain[name].norm()
        is_packed = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        low, high = {"nf4": (0.08, 0.1), "fp8": (0.02, 0.03)}[format] if is_packed else (0, 0)
        assert low <= error <= high, name
    assert_match(_logits(model, device), _logits(widened), 2e-5)
    enable_activation_checkpointing(
        _adapted(model), use_reentrant=False, context_fn=ep_moe.selective_checkpoint_contexts
    )
    own_loss(model, device).backward()
    mean_loss(_adapted(widened), dist.get_world_size()).backward()
    assert_match(gradients_of(model), gradients_of(widened), 1e-4)
    assert ModelFlops(model).of_weights(1, 1, 1) == ModelFlops(widened).of_weights(1, 1, 1)


@pytest.mark.parametrize(
    ("family", "format", "world"),
    [("qwen3_moe", "nf4", 2), slow("gpt_oss", "nf4", 1), slow("granitemoe", "fp8", 2)],
)
def test_a_plain_checkpoint_is_packed_as_it_loads(run_ranks, tmp_path, family, format, world):
    run_ranks(world, _packed_while_loading, save_plain(tmp_path / "in", family), format, tmp_path / "out")


def _in_bf16(device, folder, options):
    """Every token takes every expert, so that rounding cannot change the routing."""
    grads = []
    for dequantize in (False, True):
        model = ep_moe.from_pretrained(folder, dequantize=dequantize, num_experts_per_tok=8, **options)
        own_loss(_adapted(model), device).backward()
        grads.append(gradients_of(model))
    assert_match(*grads, 0.1)


@pytest.mark.parametrize(
    ("format", "options"),
    [slow_on_cpu("mxfp4", {}), slow("fp8", FP32 | {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)})],
)
def test_in_bf16(run_ranks, checkpoint, format, options):
    run_ranks(2, _in_bf16, checkpoint(format), options)


def _never_waits(device, folder):
    experts = _adapted(ep_moe.from_pretrained(folder)).model.layers[0].mlp.experts
    x = torch.randn(64, SIZES["hidden_size"], device=device, dtype=torch.bfloat16, requires_grad=True)
    weights, ids = torch.rand(64, 8, device=device).topk(2)

    def step():
        out = experts(x, ids, weights)
        return {"out": out.detach(), "d_x": torch.autograd.grad(out.sum(), x)[0]}

    expected = step()
    with no_host_sync():
        actual = step()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.gpu
def test_packed_experts_never_wait_for_the_gpu_on_one_rank(run_ranks, checkpoint):
    run_ranks(1, _never_waits, checkpoint("mxfp4"))


def _experts_read(device, folder):
    read, real = set(), packed_slices.PackedSlice.packed

    def noting(part, device, *experts):
        if device.type != "meta" and ".experts." in part.key:
            read.update(range(8)[experts[0]] if len(part.shape) == 3 else [int(part.key.split(".")[-3])])
        return real(part, device, *experts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_slices.PackedSlice, "packed", noting)
        ep_moe.from_pretrained(folder)
        ep_moe.from_pretrained(folder, dequantize=True)
    return read


def test_each_rank_reads_its_own_experts(run_ranks, checkpoint):
    assert run_ranks(2, _experts_read, checkpoint("fp8")) == [{0, 1, 2, 3}, {4, 5, 6, 7}]


def _exports(device, folder, out):
    import peft

    model = _adapted(ep_moe.from_pretrained(folder, **FP32))
    wide = _adapted(ep_moe.from_pretrained(folder, dequantize=True, **FP32))
    expected = _logits(model, device)
    for name, each in (("packed", model), ("wide", wide)):
        ep_moe.export_pretrained(each, out / name, dtype=torch.bfloat16)
    assert_equal(stored(out / "packed"), stored(out / "wide"))
    assert "quantization_config" not in (out / "packed/config.json").read_text()
    ep_moe.export_pretrained(model, out / "merged")
    assert_match(_logits(_load(out / "merged")), expected, 1e-4)
    with pytest.raises(ValueError, match="would lose the base model"):
        ep_moe.export_pretrained(ep_moe.from_pretrained(folder), folder)

    ep_moe.save_adapters(out / "adapters", model)
    ep_moe.export_adapters(model, out / "peft")
    for path in ("adapters", "peft"):
        assert_equal(
            _logits(ep_moe.load_adapters(out / path, ep_moe.from_pretrained(folder, **FP32)), device), expected
        )
    assert_match(_logits(peft.PeftModel.from_pretrained(stock_dequantized(folder), out / "peft")), expected, 1e-4)


@pytest.mark.parametrize("format", [slow_on_cpu("mxfp4"), slow("fp8")])
def test_adapters_and_merged_exports(run_ranks, checkpoint, tmp_path, format):
    run_ranks(2, _exports, checkpoint(format), tmp_path)


def _carries_over(device, folder, out, limit):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="no use for"):
        patch.setattr(origin, "_MAX_KEPT", limit)
        ep_moe.export_pretrained(ep_moe.from_pretrained(folder), out)


@pytest.mark.parametrize("limit", [0, slow(2**31)])
def test_a_quantised_layer_that_training_does_not_load_is_exported_wide(run_ranks, tmp_path, limit):
    folder, key = save_fp8(tmp_path / "in"), "mtp.layers.0.mlp.experts.0.up_proj.weight"
    values = torch.randn(128, 256).to(torch.float8_e4m3fn)
    write(folder, stored(folder) | {key: values, f"{key}_scale_inv": torch.tensor([[2.0, 4.0]])}, settings(folder))
    run_ranks(2, _carries_over, folder, tmp_path / "out", limit)
    exported = {name: tensor for name, tensor in stored(tmp_path / "out").items() if name.startswith("mtp.")}
    assert_same_bits(exported, {key: values.bfloat16() * torch.tensor([2, 4]).repeat_interleave(128)})


def _steps(device, folder, out, frozen, start, stop):
    model = _adapted(ep_moe.from_pretrained(folder, quantize="nf4", **FP32))
    optimizer = adamw(model.parameters())
    if start:
        ep_moe.load_checkpoint(out, model, optimizer)
    for step in range(start, stop):
        loss = model(ids := batch(0, step, device=device), labels=ids).loss
        loss.backward()
        ep_moe.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            ep_moe.save_checkpoint(out, model, optimizer, frozen=frozen)
    for other in ("fp8", None) if start else ():
        with pytest.raises(ValueError, match=f"is for nf4 experts, but the model's are {other or 'plain'}"):
            ep_moe.load_checkpoint(out, _adapted(ep_moe.from_pretrained(folder, quantize=other, **FP32)))
    return weights_of(model)


@pytest.mark.parametrize(("frozen", "world"), [(False, 2), slow(True, 1)])
def test_a_checkpoint_resumes_on_its_own_format_only(run_ranks, checkpoint, tmp_path, frozen, world):
    whole = run_ranks(2, _steps, checkpoint("plain"), tmp_path, frozen, 0, 2)[0]
    assert_match(run_ranks(world, _steps, checkpoint("plain"), tmp_path, frozen, 1, 2)[0], whole, 1e-4 * (world != 2))


def _with_trainer(device, kind, folder, out):
    def run(name, resume=None, **options):
        model = _adapted(ep_moe.from_pretrained(folder, **FP32, **options))
        extra = {"ref_model": ep_moe.from_pretrained(folder, **FP32, **options)} if kind == "dpo" else None
        _trainer(kind, model, out / name, 2, extra, max_steps=3, eval_strategy="no").train(resume)
        return {name: weight for name, weight in weights_of(model).items() if ".lora." in name}

    packed = run("packed")
    assert_match(packed, run("wide", dequantize=True), 1e-4)
    assert_equal(run("packed", str(out / "packed/checkpoint-2")), packed)
    if kind == "dpo":
        with pytest.raises(ValueError, match="the reference model is not packed"):
            _trainer(kind, ep_moe.add_lora(ep_moe.from_pretrained(out.parent, quantize="nf4"), 2), out, 2)
    else:
        with pytest.raises(ValueError, match=r"call ep_moe\.add_lora"):
            _trainer(kind, ep_moe.from_pretrained(folder), out / "frozen", 2).train()


@pytest.mark.parametrize("kind", [slow("plain"), slow("sft"), slow("dpo")])
def test_stock_trainers(run_ranks, checkpoint, tmp_path, kind):
    run_ranks(2, _with_trainer, kind, checkpoint("fp8"), save_plain(tmp_path) / "out")


def _refusals(device, folder, out):
    model = ep_moe.from_pretrained(folder, **FP32)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    enable_activation_checkpointing(model, use_reentrant=False)
    with pytest.raises(RuntimeError, match=r"call ep_moe\.add_lora.*dequantize=True"):
        own_loss(model, device).backward()

    model, wide = (ep_moe.from_pretrained(folder, dequantize=each) for each in (False, True))
    with pytest.raises(ValueError, match="gate_up_proj is packed as FP8"):
        model.load_state_dict(wide.state_dict(), strict=False)
    with pytest.raises(ValueError, match="already split"):
        ep_moe.shard_experts(model, placement=[range(5), range(3, 8)])
    ep_moe.add_lora(wide, 2).model.layers[0].mlp.experts.down_proj.requires_grad_()
    ep_moe.save_adapters(out / "adapters", wide)
    with pytest.raises(ValueError, match=r"holds a trained model\.layers\.0\.mlp\.experts\.down_proj"):
        ep_moe.load_adapters(out / "adapters", model)
    ep_moe.export_pretrained(model, out / "wide")
    with pytest.raises(ValueError, match="quantize is nf4 on rank 0 but fp8 on rank 1"):
        ep_moe.from_pretrained(out / "wide", quantize=("nf4", "fp8")[dist.get_rank()])


def test_what_cannot_work_on_packed_experts_is_refused(run_ranks, checkpoint, tmp_path):
    run_ranks(2, _refusals, checkpoint("fp8"), tmp_path)


def _cast(device, folder):
    model, expected = ep_moe.from_pretrained(folder), _logits(ep_moe.from_pretrained(folder, **FP32), device)
    assert model.dtype == torch.bfloat16
    assert_match(_logits(model.to(torch.float32), device), expected, 1e-6)


def test_a_cast_leaves_the_packed_bytes_alone(run_ranks, checkpoint):
    run_ranks(2, _cast, checkpoint("mxfp4"))


def _fresh(device, format, out):
    config = tiny_config("gpt_oss", **SIZES)
    for name, quantize in (("packed", format), ("plain", None)):
        torch.manual_seed(0)
        ep_moe.export_pretrained(ep_moe.from_config(copy.deepcopy(config), quantize=quantize), out / name)
    assert_match(stored(out / "packed"), stored(out / "plain"), {"nf4": 0.1, "mxfp4": 0.13}[format])
    config.quantization_config = {"quant_method": "mxfp4"}
    assert packed_format(ep_moe.from_config(config, quantize=format)) == format
    with pytest.raises(ValueError, match="remove it to train all weights, or pass quantize"):
        ep_moe.from_config(config)


@pytest.mark.parametrize("format", ["mxfp4", slow("nf4")])
def test_fresh_weights_are_packed(run_ranks, tmp_path, format):
    run_ranks(2, _fresh, format, tmp_path)


def _refused(device, folder, message, options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises((ValueError, TypeError), match=message):
        patch.delattr("ep_moe.training.pretrained.allocate_meta_tensors")  # no weights have begun to load
        ep_moe.from_pretrained(folder, **options)


_FP8 = "model.layers.1.mlp.experts.6.up_proj.weight"
_MXFP4 = "model.layers.1.mlp.experts.down_proj"
_INT4 = "model.layers.1.mlp.experts.7.down_proj.weight"


@pytest.mark.parametrize(
    ("kind", "changes", "options", "message"),
    [
        (
            "fp8",
            {f"{_FP8}_scale_inv": torch.ones(2, 1)},
            {},
            rf"{_FP8}_scale_inv has shape \[2, 1\], expected \[1, 2\]",
        ),
        ("fp8", {f"{_FP8}_scale_inv": None}, {"dequantize": True}, f"lacks {_FP8}_scale_inv"),
        ("fp8", {_FP8: torch.ones(128, 256)}, {}, f"{_FP8}_scale_inv, which belongs to no weight"),
        ("fp8", {_FP8: torch.ones(128, 256), f"{_FP8}_scale_inv": None}, {}, f"{_FP8} is plain"),
        ("fp8", {}, {"quantize": "nf4"}, "already in FP8"),
        ("fp8", {}, {"quantization_config": {}}, "use quantize or dequantize"),
        ("mxfp4", {f"{_MXFP4}_scales": torch.ones(8, 256, 8, dtype=torch.uint8)}, {}, f"{_MXFP4}_scales has shape"),
        ("mxfp4", {f"{_MXFP4}_scales": torch.ones(8, 256, 4)}, {}, f"{_MXFP4}_scales has dtype F32"),
        ("int4", {f"{_INT4}_scale": torch.ones(256, 1)}, {}, f"{_INT4}_scale has shape"),
        ("int4", {f"{_INT4}_shape": torch.tensor([256, 64])}, {}, rf"{_INT4}_shape holds \[256, 64\]"),
        ("int4", {f"{_INT4}_g_idx": torch.arange(128)}, {}, f"{_INT4}_g_idx"),
        ("plain", {_FP8: torch.ones(128, 256, dtype=torch.int8)}, {}, f"{_FP8} is quantised, of dtype I8"),
        ("plain", {}, {"quantize": "int3"}, "quantize is 'int3'"),
        ("plain", {}, {"quantize": "nf4", "dequantize": True}, "give one of the two"),
        ("plain", {}, {"quantize": "nf4", "hidden_act": "mish"}, r"layers\.0\.mlp\.experts has an activation"),
    ],
)
def test_faults_are_named_on_every_rank_before_loading(
    run_ranks, checkpoint, tmp_path, kind, changes, options, message
):
    tensors = {key: tensor for key, tensor in (stored(checkpoint(kind)) | changes).items() if tensor is not None}
    run_ranks(2, _refused, write(tmp_path, tensors, settings(checkpoint(kind))), message, options)
