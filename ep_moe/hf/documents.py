"""Says whether a transformers model keeps the documents of a packed row apart, and guards the models that do not.

Comparing outputs cannot tell: fresh weights hide a recurrent state, an indexer acts only on long rows, and 16 bits add
noise. So the answer has two parts, neither of which looks at the weights. The family must be one whose tokens meet only
in plain attention. And the installed transformers must hand every layer a mask that ends at the documents' borders,
which differs between releases.
"""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.torch_compat import in_backward
from ep_moe.hf.compat import attention_of, is_model, model_from_config
from ep_moe.parallel.cpu_group import CpuGroup

# By the text model's `model_type`. tests/multigpu/hf/test_families.py compares each with its documents run alone.
_ONLY_ATTENTION = """
afmoe aria_text axk1 beam cohere2_moe deepseek_ocr2_text deepseek_v2 deepseek_v3 dots1 ergo ernie4_5_moe exaone_moe
flex_olmo flint gemma4_text glm4_moe glm4_moe_lite gpt_oss granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe
hy_v3 kolibri1 laguna longcat_flash mellum mimo_v2_flash minicpm5_moe minimax_m2 mistral4 mixtral muse_spark_text olmoe
phimoe qwen2_moe qwen3_moe qwen3_omni_moe_text qwen3_vl_moe_text solar_open step3p5 unlimited_ocr_text
"""
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "reference_sliding_attention"}
FUSED_ATTENTION = "ep_moe_"  # starts the name of hf/fusion/attention.py's wrapper around "sdpa" or "eager"
_WITH_MASKS = ("eager", "sdpa", "flex_attention")
_PACKED = "position_ids start again within a row, which marks packed documents"


def keeps_documents_apart(model: nn.Module, rows: int | None = None) -> bool:
    """Whether each document of a packed row comes out as it would alone. False wherever that is not known.

    Documents are marked by `position_ids` that start again, with no `attention_mask` and with `use_cache=False`. `rows`
    is the batch size, if known: flash attention finds the documents only in a batch of one row. The model may be
    wrapped, split or on the meta device. It is not run, and no other rank takes part.
    """
    if (inner := transformers_model(model)) is None or not has_only_attention(inner):
        return False
    text = inner.config.get_text_config()
    attention = attention_of(text).removeprefix(FUSED_ATTENTION)
    flash = "flash" in attention and rows == 1 and getattr(text, "is_causal", True)
    flash = flash and text.model_type != "mistral4"  # in transformers 5.17 its attention keeps the positions to itself
    if not (flash or attention in _WITH_MASKS):
        return False
    positions = torch.tensor([[0, 1, 0, 1, 2]], device="cpu")
    try:
        calls = _layer_inputs(inner, positions)
    except Exception:  # a release that builds its inputs in a way that we cannot follow
        return False
    if flash:
        return bool(calls) and all(positions.equal(call.get("position_ids", positions[:0])) for call in calls)
    return bool(calls) and all(_hides(call.get("attention_mask"), start=2) for call in calls)


def guard_packed_rows(model: nn.Module, cpus: CpuGroup) -> None:
    """Before each forward pass on packed rows, turn off what would join the documents, or raise on all ranks."""
    if (inner := transformers_model(model)) is None:
        return
    names = list(inspect.signature(inner.forward).parameters)
    verdicts: dict[tuple[str, bool], bool] = {}

    def keeps_apart(rows: int) -> bool:
        key = attention_of(inner.config.get_text_config()), rows == 1
        if key not in verdicts:
            verdicts[key] = keeps_documents_apart(inner, rows)
        return verdicts[key]

    def changes_for(given: dict[str, Any]) -> dict[str, Any]:
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if not isinstance(positions, Tensor) or positions.ndim < 2 or positions.shape[-1] < 2:
            return {}
        tokens = next((given[name] for name in ("input_ids", "inputs_embeds") if name in given), positions)
        is_2d = isinstance(mask, Tensor) and mask.ndim == 2
        own_mask = mask is not None and not is_2d  # a 4-D mask, with which the caller decides what attends to what
        apart = has_only_attention(inner) if own_mask else keeps_apart(len(tokens))
        has_cache = "past_key_values" in given or "cache" in given
        text = inner.config.get_text_config()
        if apart and (own_mask or not (is_2d or has_cache or given.get("use_cache", getattr(text, "use_cache", True)))):
            return {}
        # Only now are the values read, as transformers itself does when it looks for documents.
        if not _is_packed(positions, mask if is_2d else given.get("routing_mask"), own_mask):
            return {}
        if not apart:
            raise ValueError(
                f"{_PACKED}, but {inner.config.model_type} with {attention_of(text)} attention lets a document "
                "see those before it, or is not known to keep them apart: give each document a row of its own"
            )
        if has_cache or given.get("use_cache"):
            raise ValueError(f"{_PACKED}, but with a cache a document sees those before it: pass use_cache=False")
        if isinstance(mask, Tensor) and not mask.all():
            raise ValueError(
                f"{_PACKED}, but with an attention_mask a document sees those before it: put the padding at the end of "
                "the rows, and pass the mask as routing_mask"
            )
        return {"attention_mask": None, "use_cache": False}

    @torch.compiler.disable
    def check(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        given = dict(zip(names, args, strict=False)) | kwargs
        changes, refusal = {}, None
        try:
            changes = changes_for({name: value for name, value in given.items() if value is not None})
        except ValueError as error:
            refusal = str(error)
        if not in_backward():
            cpus.check_same({}, refusal)
        return ((), given | changes) if changes else None

    inner.register_forward_pre_hook(check, with_kwargs=True, prepend=True)


def _is_packed(positions: Tensor, real: Tensor | None, own_mask: bool) -> bool:
    """`positions` is [B, S], or [axes, B, S] for multimodal RoPE. The mask `real` may cover a KV cache too."""
    positions = positions[0] if positions.ndim == 3 and len(positions) == 4 else positions  # the text's come first
    positions = positions.amax(0) if positions.ndim == 3 else positions
    if real is None and own_mask:  # that does not show the padding, as in `generate` with a static cache
        real = (positions.roll(-1, 1) == positions + 1).cumsum(1) > 0  # padding ends where positions start to rise
    real = torch.ones_like(positions) if real is None else real[:, -positions.shape[1] :].to(positions.device)
    if real.shape[1] != positions.shape[1]:  # the model has a better message for that
        return False
    real = real != 0
    again = (positions == 0) & real & (real.cumsum(1) > 1)
    return bool(again.any())


def has_only_attention(model: Any) -> bool:
    """Whether the tokens of a transformers model meet nowhere but in attention, under the mask that it is given."""
    text = model.config.get_text_config()
    layers = getattr(text, "layer_types", None) or ()
    return text.model_type in _ONLY_ATTENTION.split() and _PLAIN_LAYERS.issuperset(layers)


def transformers_model(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, or None."""
    return next(filter(is_model, model.modules()), None)


def _hides(mask: Any, start: int) -> bool:
    """Whether the additive mask [1, 1, S, S] keeps the tokens before `start` and those from it on from each other."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    hidden = mask[0, 0] <= torch.finfo(mask.dtype).min
    return bool(hidden[start:, :start].all() and hidden[:start, start:].all())


@torch.no_grad()
def _layer_inputs(model: Any, positions: Tensor) -> list[dict[str, Any]]:
    """The arguments that each layer gets, in a copy of the model whose layers hold no memory and do nothing."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    calls = []

    def record(signature: inspect.Signature, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(signature.bind_partial(*args).arguments | kwargs)
        return calls[-1]["hidden_states"]

    def prepare(module: nn.Module) -> None:
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = functools.partial(record, inspect.signature(module.forward))
            return
        if isinstance(module, nn.Embedding):  # every id is 0
            module.weight, module.padding_idx = nn.Parameter(module.weight[:1]), None
        module.to_empty(device="cpu", recurse=False)
        for child in module.children():
            prepare(child)

    # FSDP2 gives the model a class of its own.
    stock: Any = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    with torch.device("meta"):
        empty = model_from_config(stock, copy.deepcopy(model.config), dtype=torch.float32, attn_implementation="eager")
    prepare(body := empty.base_model.eval())
    with torch.device("cpu"):
        body(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
    return calls
