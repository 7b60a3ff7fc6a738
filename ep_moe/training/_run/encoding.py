"""From a record to token ids. A token that is context only, and not to be predicted, is stored as `~id`."""

import os
import re
from datetime import datetime
from typing import Any

# Stands for a special token's name inside a message, so that the user's text stays text.
_HIDDEN = re.compile("\U000ffffd(\\d+)\U000ffffd")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Encoder:
    def __init__(self, tokenizer: Any, started: datetime) -> None:
        self._tokenizer, self._started = tokenizer, started
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = sorted(special, key=lambda name: (-len(name), name))
        self._any_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    def __call__(self, record: dict[str, Any]) -> list[int]:
        return self._text(record["text"]) if record.get("text") is not None else self._chat(record)

    def _text(self, text: str) -> list[int]:
        ids = self._tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"] if text else []
        end = self._tokenizer.eos_token_id
        return [*ids, end] if ids and end not in (None, ids[-1]) else ids

    def _chat(self, record: dict[str, Any]) -> list[int]:
        """Only the assistant's turns are predicted."""
        if not self._tokenizer.chat_template:
            raise ValueError('the tokenizer has no chat template, so the data must be "text"')
        messages = [message | {"content": self._hide(message["content"])} for message in record["messages"]]
        tools = record.get("tools")
        # Some templates hold the date, which must not change when a run resumes on another day.
        template = self._tokenizer.get_chat_template(tools=tools)
        template = _TODAY.sub(lambda call: repr(self._started.strftime(call[2])), template)

        def render(count: int, **options: bool) -> str:
            chat = messages[:count]
            return self._tokenizer.apply_chat_template(chat, tools, chat_template=template, tokenize=False, **options)

        text, answers = render(len(messages)), []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                prompt = render(index, add_generation_prompt=True)
                start = len(os.path.commonprefix([text, prompt]))  # noqa: RUF071 (these are no paths)
                answers.append(range(start, _end_of_answer(text, start, render(index + 1), message["content"])))
        return [token if any(at in span for span in answers) else ~token for token, at in self._tokens(text)]

    def _hide(self, content: str) -> str:
        return self._any_special.sub(lambda name: f"\U000ffffd{self._special.index(name[0])}\U000ffffd", content)

    def _tokens(self, text: str) -> list[tuple[int, int]]:
        """Each token with the place of its last character."""
        tokens: list[tuple[int, int]] = []
        start = 0
        for index, part in enumerate(_HIDDEN.split(text)):
            hidden = index % 2 == 1
            encoded = self._tokenizer(
                self._special[int(part)] if hidden else part,
                add_special_tokens=False,
                split_special_tokens=hidden,
                return_offsets_mapping=True,
                verbose=False,
            )
            ends = [start if hidden else start + end - 1 for _, end in encoded["offset_mapping"]]
            tokens += zip(encoded["input_ids"], ends, strict=True)
            start += len(part) + 2 * hidden
        return tokens


def _end_of_answer(text: str, start: int, up_to_it: str, content: str) -> int:
    if text.startswith(up_to_it):
        return len(up_to_it)
    # The template writes a turn differently when it is the last, as with reasoning. Take it up to its end marker.
    last_line = content.strip().rpartition("\n")[2]
    if (found := text.find(last_line, start)) < 0:
        raise ValueError("the chat template leaves out an assistant message")
    marker = re.match(r"\s*<[^<>]*>", text[found + len(last_line) :])
    return found + len(last_line) + (marker.end() if marker else 0)
