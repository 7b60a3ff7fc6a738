"""A model's token ids: how many there are, which end an answer, and the tokenizer if it has one."""

import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ep_moe.hf.hub import model_file

_OTHER_FILES = ("tokenizer_config.json", "tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "merges.txt")
_BROKEN = "\ufffd"  # what bytes decode to that make no whole character
_LOOK_BACK = 32  # tokens: searching a whole prompt of special tokens would hold up the other requests
_PIECE = 1 << 16  # characters
_CUT_COST = 64  # more tokens than cutting a text in two can add
_MOST_HELD = 32  # tokens with stray bytes: each new token decodes them all again
# gpt-oss's and Gemma 4's special tokens that set reasoning and tool calls apart, by the one that tells the format.
# A text keeps them, as it keeps other models' <think>. Without them, it would run the reasoning into the answer.
HARMONY = "<|channel|>"
_MARKERS = {
    HARMONY: (HARMONY, "<|start|>", "<|constrain|>", "<|message|>", "<|end|>"),
    "<|channel>": ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
}


@dataclass(frozen=True)
class Vocabulary:
    size: int
    end_tokens: tuple[int, ...] = ()
    tokenizer: Any = None
    why_no_tokenizer: str = "has no tokenizer files"
    needs_bos: bool = False  # even where the tokenizer adds none

    def __post_init__(self) -> None:
        if self.tokenizer is not None and not (callable(self.tokenizer) and hasattr(self.tokenizer, "decode")):
            raise TypeError(f"tokenizer is a {type(self.tokenizer).__name__}, expected one of transformers' tokenizers")

    def encode(self, name: str, text: str, max_seq_len: int = sys.maxsize) -> list[int]:
        if not text:  # a tokenizer might add a start token
            return []
        if self.tokenizer is None:
            raise ValueError(f"{name} is text, but the model {self.why_no_tokenizer}: pass token ids, or tokenizer=")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: {error}") from error
        if is_far_too_long(self.tokenizer, text, max_seq_len):
            raise ValueError(f"{name} has {len(text):,} characters, and more tokens than max_seq_len, {max_seq_len}")
        return self.ids_of(text)

    def ids_of(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        bos = self.tokenizer.bos_token_id if self.needs_bos and add_special_tokens else None
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    @functools.cached_property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that a text keeps."""
        return next((markers for name, markers in _MARKERS.items() if name in self._special.values()), ())

    def decode(self, ids: list[int], context: Sequence[int] = ()) -> str | None:
        """The text that `ids` add behind `context`. Some tokenizers drop the space that a text opens with."""
        if self.tokenizer is None:
            return None
        before, after = self._text_of([*context]), self._text_of([*context, *ids])
        return after[len(before) :] if after.startswith(before) else self.decode(ids)

    def context_of(self, prompt: list[int]) -> list[int]:
        """Its last few tokens that spell whole characters. A character takes up to four."""
        for end in range(len(prompt) if self.tokenizer is not None else 0, 0, -1)[:_LOOK_BACK]:
            for start in reversed(range(max(end - 4, 0), end)):
                if (text := self.decode(prompt[start:end])) and _BROKEN not in text:
                    return prompt[start:end]
        return []

    def text_after(self, prompt: list[int], ids: list[int]) -> str | None:
        text = self.decode(ids, self.context_of(prompt))
        if text is None or _BROKEN not in text:
            return text
        # With byte fallback, one stray byte would take the whole characters next to it along.
        detokenizer = Detokenizer(self, prompt)
        return "".join(detokenizer.add(token) or "" for token in ids) + (detokenizer.rest() or "")

    def check(self, name: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            wrong = next(token for token in ids if not 0 <= token < self.size)
            raise ValueError(f"{name} holds the id {wrong}, expected 0 to {self.size - 1}, the model's vocabulary")

    def _text_of(self, ids: list[int]) -> str:
        if markers := self.markers:
            ids = [token for token in ids if token not in self._special or self._special[token] in markers]
        return self.tokenizer.decode(ids, skip_special_tokens=not markers, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return {index: token.content for index, token in added.items() if token.special}


class Detokenizer:
    """Decodes only the latest tokens, behind the ones before them: a token's text can depend on its neighbour."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._decode, self._context = vocabulary.decode, vocabulary.context_of(prompt)
        self._held: list[int] = []
        self.characters = 0  # given out so far

    def add(self, token: int) -> str | None:
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith(_BROKEN):  # a character's other bytes are yet to come
            if not self._decode([token, token]):  # a text leaves it out. Twice, since it may drop its first space too.
                self._held.pop()
            if not (text and len(self._held) > _MOST_HELD and _BROKEN in text[:-1]):
                return text and ""
        self._context, self._held = self._held, []
        self.characters += len(text)
        return text

    def rest(self) -> str | None:
        return self._decode(self._held, self._context)


def is_far_too_long(tokenizer: Any, text: str, limit: int) -> bool:
    """Whether a part of `text` already has more than `limit` tokens. The cost follows the limit, and not the text."""
    tokens = 0
    for start in range(0, len(text) - _PIECE if len(text) > limit else 0, _PIECE):
        tokens += len(tokenizer(text[start : start + _PIECE], verbose=False)["input_ids"]) - _CUT_COST
        if tokens > limit:
            return True
    return False


def vocabulary_of(config: Any, generation_config: Any, tokenizer: Any, why_no_tokenizer: str) -> Vocabulary:
    text = config.get_text_config()
    # Qwen3.5's config.json names only the end of a document, and its tokenizer the end of a turn.
    ends = tuple(dict.fromkeys(end_tokens(generation_config, text) + end_tokens(tokenizer)))
    # Gemma 4 fails without its BOS token, which the instruction-tuned tokenizers leave to the chat template.
    return Vocabulary(text.vocab_size, ends, tokenizer, why_no_tokenizer, text.model_type == "gemma4_text")


def end_tokens(*sources: Any) -> tuple[int, ...]:
    """Those of the first config or tokenizer that has any."""
    ends = next((ids for source in sources if (ids := getattr(source, "eos_token_id", None)) is not None), ())
    return (ends,) if isinstance(ends, int) else tuple(ends)


def try_tokenizer(name: str, revision: str | None = None, **options: Any) -> tuple[Any, str]:
    """The model's tokenizer, or None and what is wrong with the model. A failed download raises."""
    import transformers

    if not model_file(name, "tokenizer.json", revision):
        files = [path for filename in _OTHER_FILES if (path := model_file(name, filename, revision))]
        if not files:
            return None, Vocabulary.why_no_tokenizer
        # transformers would convert them all the same, with another model's pattern.
        if ranks := next(filter(_holds_ranks, files), None):
            return None, f"has its tokenizer as tiktoken's ranks in {ranks.name}, which do not say how a text is split"
        if any(path.name == "tokenizer_config.json" and b'"AutoTokenizer"' in path.read_bytes() for path in files):
            return None, "has a tokenizer that is defined by its own code, which ep_moe does not run"
    try:
        found = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # damaged files raise any kind, and some tokenizers are remote code
        return None, f"has a tokenizer that cannot be loaded ({str(error).strip().partition(chr(10))[0]})"
    # Without its vocabulary, transformers builds one that knows only its special tokens.
    return found if len(found) > len(found.all_special_tokens) else None, Vocabulary.why_no_tokenizer


def _holds_ranks(path: Path) -> bool:
    """Each line has a token in base64, and its number."""
    with path.open("rb") as file:
        return path.suffix == ".model" and re.fullmatch(rb"[\w+/=]+ \d+\s+", file.readline(1000)) is not None
