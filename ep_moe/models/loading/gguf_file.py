"""A checkpoint in one GGUF file, as llama.cpp's converter and quantiser write it, with its byte-level BPE tokenizer."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gguf
import tokenizers
import torch
import transformers
from transformers.models.qwen2.tokenization_qwen2 import Qwen2Tokenizer

from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.models.families import config_of
from ep_moe.models.loading.checkpoint import Stored
from ep_moe.models.loading.vocabulary import Vocabulary

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PACKED = ("Q8_0", "Q4_K", "Q6_K")
_RENAMES = {
    r"^token_embd\.": "model.embed_tokens.",
    r"^output_norm\.": "model.norm.",
    r"^output\.": "lm_head.",
    r"^blk\.": "model.layers.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.attn_([qkv])\.": r".self_attn.\1_proj.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.attn_output\.": ".self_attn.o_proj.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn_gate_inp\.": ".mlp.gate.",
    r"\.ffn_(gate|up|gate_up|down)_exps\.weight$": r".mlp.experts.\1_proj",
}
# Each setting of transformers' config, with its key among the architecture's metadata.
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_OWN_SETTINGS = {
    "granitemoe": {
        "intermediate_size": "feed_forward_length",
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    "qwen3moe": {"moe_intermediate_size": "expert_feed_forward_length", "head_dim": "attention.key_length"},
}
_FIXED_SETTINGS: dict[str, dict[str, Any]] = {
    "granitemoe": {"model_type": "granitemoe"},
    "qwen3moe": {"model_type": "qwen3_moe", "norm_topk_prob": True},
}
_SPLITTERS = ("qwen2", "refact", "starcoder", "gpt-2")
# A file names one end token, where Qwen's generation config has both of these.
_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")


class GgufCheckpoint:
    renames: Mapping[str, str] | None = _RENAMES

    def __init__(self, path: str) -> None:
        self.name = path
        try:
            reader = _Reader(path)
            self._metadata = {key: field.contents() for key, field in reader.fields.items()}
        except (ValueError, IndexError, KeyError) as error:
            raise ValueError(f"'{path}' is truncated, or is not a GGUF file: {error}") from error
        if self._metadata.get("split.count", 1) > 1 or reader.byte_order != "I":
            raise ValueError(f"'{path}' is one of several parts, or big-endian: expected a whole little-endian file")
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._family = self._metadata.get("general.architecture", "")
        if self._family not in _OWN_SETTINGS:
            raise ValueError(f"'{path}' has the architecture {self._family!r}, expected {' or '.join(_OWN_SETTINGS)}")
        self.config = config_of(path, self._settings())

    def vocabulary(self, tokenizer: Any = None) -> Vocabulary:
        return vocabulary_of(self._metadata, self.config.vocab_size, tokenizer)

    @contextmanager
    def tensors(self, is_needed: Callable[[str], bool]) -> Iterator[dict[str, Stored]]:
        yield {name: _stored(each, self._row_order(each)) for name, each in self._tensors.items() if is_needed(name)}

    def _settings(self) -> dict[str, Any]:
        def value(key: str) -> Any:
            if f"{self._family}.{key}" not in self._metadata:
                raise ValueError(f"'{self.name}' lacks the metadata {self._family}.{key}")
            return self._metadata[f"{self._family}.{key}"]

        if "token_embd.weight" not in self._tensors:
            raise ValueError(f"'{self.name}' lacks token_embd.weight")
        rope = {"rope_theta": value("rope.freq_base"), "rope_type": "default"}
        prefix = f"{self._family}.rope.scaling."
        scaling = {key.removeprefix(prefix): item for key, item in self._metadata.items() if key.startswith(prefix)}
        if scaling.pop("type", "none") != "none":
            if unread := scaling.keys() - {"factor", "original_context_length", "finetuned"}:
                raise ValueError(f"'{self.name}' sets {prefix}{min(unread)}, which the Engine does not read")
            rope["rope_type"], rope["factor"] = value("rope.scaling.type"), value("rope.scaling.factor")
            rope["original_max_position_embeddings"] = value("rope.scaling.original_context_length")
        return {
            **{name: value(key) for name, key in (_SETTINGS | _OWN_SETTINGS[self._family]).items()},
            **_FIXED_SETTINGS[self._family],
            "vocab_size": int(self._tensors["token_embd.weight"].shape[-1]),
            "attention_bias": "blk.0.attn_q.bias" in self._tensors,
            "tie_word_embeddings": True,  # unless the file has a head
            "rope_parameters": rope,
            "dtype": "bfloat16",
        }

    def _row_order(self, tensor: Any) -> torch.Tensor | None:
        """For Granite, the converter moves each row of q and k next to its RoPE partner. This moves them back."""
        if self._family != "granitemoe" or not any(part in tensor.name for part in (".attn_q.", ".attn_k.")):
            return None
        rows, pairs = int(tensor.shape[-1]), self.config.hidden_size // self.config.num_attention_heads // 2
        return None if rows % (2 * pairs) else torch.arange(rows).view(-1, pairs, 2).mT.flatten()


class _Reader(gguf.GGUFReader):
    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        """One at a time, to name the tensor that the file ends in."""
        tensors = []
        for field in fields:
            try:
                super()._build_tensors(start, [field])
            except ValueError as error:
                raise ValueError(f"{field.name} cannot be read ({error})") from error
            tensors += self.tensors
        self.tensors = tensors


def _stored(tensor: Any, order: torch.Tensor | None) -> Stored:
    kind = tensor.tensor_type.name

    def read(index: int | None, device: torch.device) -> torch.Tensor | QuantizedWeight:
        with warnings.catch_warnings(action="ignore"):  # the mapped file is read-only, and so is our use of it
            data = torch.from_numpy(tensor.data if index is None else tensor.data[index])
        data = data if order is None else data[order]  # no quantisation block spans two rows
        return data.view(_PLAIN[kind]) if kind in _PLAIN else QuantizedWeight.from_gguf(data.to(device), kind)

    problem = None if kind in (*_PLAIN, *_PACKED) else f"is {kind}, expected one of {', '.join([*_PLAIN, *_PACKED])}"
    return Stored(tuple(reversed(tensor.shape.tolist())), None if kind in _PLAIN else kind, read, problem)


def vocabulary_of(metadata: dict[str, Any], size: int, tokenizer: Any) -> Vocabulary:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, kind = given.get("tokens", []), (given.get("model"), given.get("pre"))
    ends = [given[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in given]
    ends += [tokens.index(token) for token in _QWEN_ENDS if kind[1] == "qwen2" and token in tokens]
    if tokenizer is None and kind[0] == "gpt2" and kind[1] in _SPLITTERS:
        tokenizer = _build_tokenizer(given)
    problem = f"has the tokenizer {kind}, expected gpt2 with one of {', '.join(_SPLITTERS)}"
    return Vocabulary(size, tuple(ends), tokenizer, problem)


def _build_tokenizer(given: dict[str, Any]) -> Any:
    tokens = given["tokens"]
    ids, merges = {token: id for id, token in enumerate(tokens)}, [tuple(pair.split(" ")) for pair in given["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    backend.decoder, splitters = tokenizers.decoders.ByteLevel(), tokenizers.pre_tokenizers
    if given["pre"] == "qwen2":
        qwen = Qwen2Tokenizer().backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    else:
        digits = [] if given["pre"] == "gpt-2" else [splitters.Digits(individual_digits=True)]
        backend.pre_tokenizer = splitters.Sequence([*digits, splitters.ByteLevel(add_prefix_space=False)])
    whole = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED
    backend.add_tokens(
        [
            tokenizers.AddedToken(token, special=kind == gguf.TokenType.CONTROL, normalized=False)
            for token, kind in zip(tokens, given["token_type"], strict=True)
            if kind in whole
        ]
    )
    named = {name: tokens[given[f"{name}_id"]] for name in ("bos_token", "eos_token") if f"{name}_id" in given}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=given.get("tokenizer.chat_template"),
        add_bos_token=given.get("add_bos_token", False),
        **named,
    )
