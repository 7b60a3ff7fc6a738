"""A model's token ids: how many there are, which end an answer, and the tokenizer if it has one."""

from dataclasses import dataclass
from typing import Any, Self

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Vocabulary:
    size: int
    end_tokens: tuple[int, ...] = ()
    tokenizer: Any = None
    why_no_tokenizer: str = "has no tokenizer files"

    @classmethod
    def load(cls, name: str, config: Any, revision: str | None = None, tokenizer: Any = None) -> Self:
        """Prompts of ids need no tokenizer, so one that cannot be loaded is an error only for text."""
        import transformers
        from transformers.utils import cached_file

        def has(filename: str) -> bool:
            return bool(cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False))

        problem = cls.why_no_tokenizer
        if tokenizer is None and any(map(has, _TOKENIZER_FILES)):
            try:
                found = transformers.AutoTokenizer.from_pretrained(
                    name, config=config, revision=revision, trust_remote_code=False
                )
            except Exception as error:  # damaged files raise any kind, and some tokenizers are remote code
                problem = f"has a tokenizer that cannot be loaded ({str(error).strip().partition(chr(10))[0]})"
            else:  # without its vocabulary, transformers builds one that knows only its special tokens
                tokenizer = found if len(found) > len(found.all_special_tokens) else None
        settings = config
        if has("generation_config.json"):
            settings = transformers.GenerationConfig.from_pretrained(name, revision=revision)
        given = (getattr(source, "eos_token_id", None) for source in (settings, config, tokenizer))
        ends = next((ids for ids in given if ids is not None), ())
        return cls(config.vocab_size, (ends,) if isinstance(ends, int) else tuple(ends), tokenizer, problem)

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

    def decode(self, ids: list[int]) -> str | None:
        if self.tokenizer is None:
            return None
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def check(self, name: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            wrong = next(token for token in ids if not 0 <= token < self.size)
            raise ValueError(f"{name} holds the id {wrong}, expected 0 to {self.size - 1}, the model's vocabulary")
