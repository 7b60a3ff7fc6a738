"""From the user's text and JSONL to token ids and parameters."""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from ep_moe._utils.lines import open_lines, parse_json
from ep_moe.cli.errors import CommandError, failing_as
from ep_moe.cli.generate.request_fields import COLUMNS_HINT, TEMPLATE_FIELDS, fields_of, is_batch_line, sampling_of
from ep_moe.engine import SamplingParams
from ep_moe.hf.chat.messages import read_chat
from ep_moe.hf.chat.template import ChatEncoder
from ep_moe.models.loading.vocabulary import is_far_too_long
from ep_moe.models.settings import longest_sequence

ANSWER_FIELDS = ("text", "token_ids", "finish_reason", "logprobs")


class Prompt(NamedTuple):
    place: str
    record: dict[str, Any]  # as it was given: it comes back with the answer
    fields: dict[str, Any]  # those that ask for something, with "messages", or a "prompt" of text or token ids
    params: SamplingParams
    is_raw: bool = False  # never a user's turn

    @property
    def last_text(self) -> str:
        if "messages" in self.fields:
            return read_chat(self.fields["messages"]).messages[-1]["content"]
        return str(self.fields["prompt"])


def collect_prompts(
    arguments: list[str], file: Path | None, common: SamplingParams, *, jsonl: bool, columns_are_data: bool
) -> list[Prompt]:
    """The prompts on the command line, then those in the file."""
    records = [(f"prompt {number}", {"prompt": text}) for number, text in enumerate(arguments, start=1)]
    records += [] if file is None else _read_records(file, jsonl)
    if not records:
        raise CommandError("no prompts: give them after the model, or with --file")
    prompts = []
    for index, (place, record) in enumerate(records):
        # With a seed, each prompt takes the next one, so equal prompts get different answers.
        params = common if common.seed is None else replace(common, seed=(common.seed + index) % 2**64)
        with failing_as(f"{place} is not UTF-8"):
            json.dumps(record, ensure_ascii=False).encode()
        with failing_as(place):
            prompts.append(_prompt(place, record, params, columns_are_data))
        if isinstance(text := prompts[-1].fields.get("prompt"), str) and not text.strip():
            raise CommandError(f"{place} is empty")
    return prompts


def encode_prompts(
    prompts: list[Prompt], tokenizer: Any, config: Any, chat: bool | None, now: datetime
) -> list[list[int]]:
    """With `chat`, a text becomes a user's turn, and otherwise it is continued. None goes by the tokenizer."""
    if chat and not tokenizer.chat_template:
        raise CommandError("--chat needs a chat template, and the tokenizer has none: leave it out, or use --tokenizer")
    chat = bool(tokenizer.chat_template) if chat is None else chat
    encoder = _Encoder(tokenizer, config.get_text_config(), now)
    encoded = []
    for prompt in prompts:
        with failing_as(prompt.place):
            encoded.append(encoder.ids(prompt.fields, chat and not prompt.is_raw))
        encoder.check_fit(prompt, encoded[-1])
    return encoded


class _Encoder:
    def __init__(self, tokenizer: Any, config: Any, now: datetime) -> None:
        self._tokenizer, self._vocab_size = tokenizer, config.vocab_size
        self._positions = getattr(config, "max_position_embeddings", None) and longest_sequence(config)
        self._chats = ChatEncoder(tokenizer, now)
        self._never_thinks = "think" not in str(tokenizer.chat_template)

    def ids(self, fields: dict[str, Any], chat: bool) -> list[int]:
        prompt = fields.get("prompt")
        if prompt is None or (chat and isinstance(prompt, str)):
            return self._chat(fields.get("messages") or [{"role": "user", "content": prompt}], fields)
        for name in ("tools", "chat_template_kwargs", *TEMPLATE_FIELDS, "add_generation_prompt"):
            if fields.get(name):
                raise ValueError(f'"{name}" is for the chat template, but this prompt is continued without one')
        if isinstance(prompt, list):
            return prompt
        self._check_length(prompt)
        special = fields.get("add_special_tokens", True)
        return self._tokenizer(prompt, add_special_tokens=special, verbose=False)["input_ids"]

    def check_fit(self, prompt: Prompt, ids: list[int]) -> None:
        place, params = prompt.place, prompt.params
        if not ids:
            raise CommandError(f"the model's tokenizer turns {place} into no tokens")
        if self._positions and len(ids) + params.max_tokens > self._positions:
            raise CommandError(
                f"{place} has {len(ids)} tokens, which with {params.max_tokens} new ones is past the model's "
                f"{self._positions} positions"
            )
        if wrong := [token for token in (*ids, *params.stop_token_ids) if not 0 <= token < self._vocab_size]:
            raise CommandError(f"{place} has the id {wrong[0]}, outside the model's {self._vocab_size} tokens")

    def _chat(self, messages: list[dict[str, Any]], fields: dict[str, Any]) -> list[int]:
        chat = read_chat(messages, fields.get("tools"), fields.get("chat_template_kwargs"))
        goes_on = chat.messages[-1]["role"] == "assistant"
        form = {"continue_final_message": goes_on, "add_generation_prompt": not goes_on, "add_special_tokens": False}
        for name, value in form.items():
            if fields.get(name, value) != value:
                raise ValueError(f'"{name}" is {json.dumps(fields[name])}, but for this chat it is {json.dumps(value)}')
        variables = chat.variables
        own = [name for name in TEMPLATE_FIELDS if fields.get(name) not in (None, "", [], {})]
        for name in own:
            if variables.setdefault(name, fields[name]) != fields[name]:
                raise ValueError(f'"{name}" differs from the one in "chat_template_kwargs"')
        if self._never_thinks and variables.get("enable_thinking") is False:
            del variables["enable_thinking"]
        try:
            rendered = self._chats.prompt(chat.messages, chat.tools, variables)
        except ValueError as error:
            if unread := [name for name in own if f'"{name}", which the chat template never reads' in str(error)]:
                raise ValueError(f'the chat template never reads "{unread[0]}". {COLUMNS_HINT}') from error
            raise
        self._check_length(rendered.text)
        return self._chats.ids(rendered)

    def _check_length(self, text: str) -> None:
        if self._positions and is_far_too_long(self._tokenizer, text, self._positions):
            raise ValueError(f"its {len(text):,} characters are past the model's {self._positions} positions")


def _read_records(file: Path, jsonl: bool) -> list[tuple[str, Any]]:
    try:
        with open_lines(file, jsonl) as (is_json, numbered):
            lines = [(f"line {number} of '{file}'", line.strip()) for number, line in numbered if line.strip()]
    except OSError as error:
        raise CommandError(f"cannot read the prompt file '{file}': {error.strerror}") from error
    except ValueError as error:
        raise CommandError(str(error)) from error
    if not lines:
        raise CommandError(f"the prompt file '{file}' is empty")
    records = []
    for place, line in lines:
        with failing_as(place):
            records.append((place, parse_json(line) if is_json else {"prompt": line}))
    return records


def _prompt(place: str, record: Any, common: SamplingParams, columns_are_data: bool) -> Prompt:
    fields = fields_of(record, columns_are_data) if isinstance(record, dict) else {}
    if ("prompt" in fields) == ("messages" in fields):
        raise ValueError('expected an object with either "prompt" or "messages"')
    given = fields.get("prompt")
    if isinstance(given, list) and all(isinstance(item, dict) for item in given):  # TRL's form
        fields["messages"] = fields.pop("prompt")
    if "messages" in fields:
        read_chat(fields["messages"])
    elif not (isinstance(given, str) or (isinstance(given, list) and all(type(item) is int for item in given))):
        raise ValueError(f'"prompt" is {given!r:.40}, expected a string, a list of messages or a list of token ids')
    try:
        params = replace(common, **sampling_of(fields, common.temperature))
    except (ValueError, TypeError) as error:
        hint = "" if is_batch_line(record) else f". {COLUMNS_HINT}"
        raise ValueError(f"{error}{hint}") from error
    for name in ANSWER_FIELDS:
        if record.get(name) is not None and name not in fields and (name != "logprobs" or params.logprobs):
            raise ValueError(f'"{name}" is a field of the answer, and would be lost: rename it')
    return Prompt(place, record, fields, params, is_raw=is_batch_line(record))
