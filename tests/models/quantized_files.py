"""Writes a transformers model as block FP8 or as GGUF, with no help from the package.

Each writer rounds the model's own weights in place to what the file holds, so that the model is the reference.
"""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.kernels.quant.cases import decode_blocks, random_blocks
from tests.models.tiny import model_of

_KEPT = ("embed_tokens", "lm_head", "router", "gate.weight", "conv1d", "_hc.", "kpool", "weights_proj", "A_log")


@torch.no_grad()
def write_fp8(model, folder, block=(128, 128), one_by_one=True):
    """DeepSeek's layout, or with not `one_by_one` that of transformers' fused experts."""
    tensors = {}

    def encode(name, matrix):
        rows, columns = matrix.shape[-2:]
        padded = torch.nn.functional.pad(matrix.float(), (0, -columns % block[1], 0, -rows % block[0]))
        scales = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0])).abs().amax((-1, -3)) / 448
        factors = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
        tensors[name], tensors[f"{name}_scale_inv"] = (matrix / factors).to(torch.float8_e4m3fn), scales
        matrix.copy_(tensors[name].float() * factors)

    for name, tensor in model.state_dict().items():
        stem, _, kind = name.rpartition(".")
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if tensor.ndim < 2 or any(part in name for part in _KEPT):
            tensors[name] = tensor
        elif one_by_one and stem.endswith("experts") and tensor.ndim == 3:
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    encode(f"{stem}.{expert}.{part}.weight", matrix)
        else:
            encode(name, tensor)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    config = json.loads(model.config.to_json_string()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def gguf_model(family, width=32):
    """Rows are whole blocks."""
    pytest.importorskip("gguf")
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 4, "num_hidden_layers": 2}
    qwen = {"moe_intermediate_size": width, "head_dim": width // 4, "mlp_only_layers": [], "attention_bias": False}
    return model_of(family, **sizes | (qwen if family == "qwen3_moe" else {}))


def q4_k_m(name):
    return "Q6_K" if name in ("token_embd", "output", "blk.1.attn_v", "blk.1.ffn_down_exps") else "Q4_K"


@torch.no_grad()
def write_gguf(model, path, type_of=lambda name: "Q8_0", tokenizer=None, splitter="gpt-2", without=None):
    """As llama.cpp's converter does. The gguf package cannot encode Q4_K and Q6_K, so those get random blocks."""
    import gguf

    config, granite = model.config, model.config.model_type == "granitemoe"
    writer = gguf.GGUFWriter(path, "granitemoe" if granite else "qwen3moe")
    _describe(writer, config, granite)
    if tokenizer is not None:
        _describe_tokenizer(writer, tokenizer, splitter)
    for seed, (name, tensor) in enumerate(_gguf_tensors(model, granite)):
        heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name.split(".")[-1])
        # A view, through which the rounded weights go back: row i of a head, then its partner i + head_dim / 2.
        view = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2) if granite and heads else tensor
        kind = "F32" if tensor.ndim == 1 or name.endswith("gate_inp") else type_of(name)
        code = gguf.GGMLQuantizationType[kind]
        if kind.endswith("_K"):
            data = random_blocks(kind, *tensor.shape, seed=seed)
            values, data = decode_blocks(kind, data), data.numpy()
        else:
            data = gguf.quantize(view.reshape(tensor.shape).float().numpy(), code)
            values = torch.from_numpy(np.array(gguf.dequantize(data, code)))
        view.copy_(values.reshape(view.shape))
        if name != without:
            writer.add_tensor(f"{name}.weight", data, raw_dtype=code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _gguf_tensors(model, granite):
    yield "token_embd", model.model.embed_tokens.weight
    yield "output_norm", model.model.norm.weight
    if not model.config.tie_word_embeddings:
        yield "output", model.lm_head.weight
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.block_sparse_moe if granite else layer.mlp
        modules = {f"attn_{part}": getattr(attention, f"{part}_proj") for part in "qkv"}
        modules |= {} if granite else {"attn_q_norm": attention.q_norm, "attn_k_norm": attention.k_norm}
        modules |= {"attn_output": attention.o_proj, "ffn_gate_inp": mlp.router if granite else mlp.gate}
        modules |= {"attn_norm": layer.input_layernorm, "ffn_norm": layer.post_attention_layernorm}
        tensors = {name: module.weight for name, module in modules.items()} | {"ffn_down_exps": mlp.experts.down_proj}
        tensors["ffn_gate_exps"], tensors["ffn_up_exps"] = mlp.experts.gate_up_proj.chunk(2, 1)
        yield from ((f"blk.{number}.{name}", tensor) for name, tensor in tensors.items())


def _describe(writer, config, granite):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_string(f"{writer.arch}.rope.scaling.type", "yarn")
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if granite:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    else:
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _describe_tokenizer(writer, tokenizer, splitter):
    normal, control, user_defined = 1, 3, 4
    added = {id: control if token.special else user_defined for id, token in tokenizer.added_tokens_decoder.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([added.get(id, normal) for id in range(len(tokenizer))])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
