"""A model's token ids: how many there are, which end an answer, and the tokenizer if it has one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    size: int
    end_tokens: tuple[int, ...] = ()
    tokenizer: Any = None
    why_no_tokenizer: str = "has no tokenizer files"

    def __post_init__(self) -> None:
        if self.tokenizer is not None and not (callable(self.tokenizer) and hasattr(self.tokenizer, "decode")):
            raise TypeError(f"tokenizer is a {type(self.tokenizer).__name__}, expected one of transformers' tokenizers")

    def encode(self, name: str, text: str) -> list[int]:
        if not text:  # a tokenizer might add a start token
            return []
        if self.tokenizer is None:
            raise ValueError(f"{name} is text, but the model {self.why_no_tokenizer}: pass token ids, or tokenizer=")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: {error}") from error
        return self.tokenizer(text)["input_ids"]

    def decode(self, ids: list[int], context: Sequence[int] = ()) -> str | None:
        """The text that `ids` add behind `context`. Some tokenizers drop the space that a text opens with."""
        if self.tokenizer is None:
            return None
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, after = (self.tokenizer.decode([*context, *more], **options) for more in ((), ids))
        return after[len(before) :] if after.startswith(before) else self.decode(ids)

    def context_of(self, prompt: list[int]) -> list[int]:
        """Its last tokens, or none if it ends inside a character."""
        return [] if (self.decode(prompt[-4:]) or "").endswith("\ufffd") else prompt[-4:]

    def check(self, name: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            wrong = next(token for token in ids if not 0 <= token < self.size)
            raise ValueError(f"{name} holds the id {wrong}, expected 0 to {self.size - 1}, the model's vocabulary")


def end_tokens(*sources: Any) -> tuple[int, ...]:
    """Those of the first config or tokenizer that has any."""
    ends = next((ids for source in sources if (ids := getattr(source, "eos_token_id", None)) is not None), ())
    return (ends,) if isinstance(ends, int) else tuple(ends)


def try_tokenizer(name: str, **options: Any) -> tuple[Any, str]:
    """The model's tokenizer, or None and what is wrong with the model."""
    import transformers

    try:
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # damaged files raise any kind, and some tokenizers are remote code
        return None, f"has a tokenizer that cannot be loaded ({str(error).strip().partition(chr(10))[0]})"
    # Without its vocabulary, transformers builds one that knows only its special tokens.
    return found if len(found) > len(found.all_special_tokens) else None, Vocabulary.why_no_tokenizer
