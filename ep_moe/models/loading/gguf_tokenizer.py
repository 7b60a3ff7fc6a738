"""The byte-level BPE tokenizer that a GGUF file describes."""

from typing import Any

import gguf
import tokenizers
import transformers
from transformers.models.qwen2.tokenization_qwen2 import Qwen2Tokenizer

from ep_moe.models.loading.vocabulary import Vocabulary

_SPLITTERS = ("qwen2", "refact", "starcoder", "gpt-2")
# A file names one end token, where Qwen's generation config has both of these.
_QWEN_ENDS = ("<|im_end|>", "<|endoftext|>")


def vocabulary_of(metadata: dict[str, Any], size: int, tokenizer: Any) -> Vocabulary:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, kind = given.get("tokens", []), (given.get("model"), given.get("pre"))
    ends = [given[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in given]
    ends += [tokens.index(token) for token in _QWEN_ENDS if kind[1] == "qwen2" and token in tokens]
    if tokenizer is None and kind[0] == "gpt2" and kind[1] in _SPLITTERS:
        tokenizer = _build(given)
    problem = f"has the tokenizer {kind}, expected gpt2 with one of {', '.join(_SPLITTERS)}"
    return Vocabulary(size, tuple(ends), tokenizer, problem)


def _build(given: dict[str, Any]) -> Any:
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
