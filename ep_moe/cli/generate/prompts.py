"""From the user's text and JSONL to token ids and parameters. A bad line keeps its place, with its error."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from ep_moe._utils.lines import open_lines, parse_json
from ep_moe.cli.errors import CommandError, failing_as
from ep_moe.cli.loading import TextModel
from ep_moe.engine import SamplingParams
from ep_moe.engine.grammar import Grammar
from ep_moe.engine.requests import checked_stop_tokens
from ep_moe.hf.chat.messages import read_chat
from ep_moe.models.settings import longest_sequence
from ep_moe.protocol.encoding import PromptEncoder, UnreadFieldError
from ep_moe.protocol.fields import PROMPT_FIELDS, SETTINGS, fields_of_body, params_of, with_checked_prompt

_COLUMNS_HINT = "If the file's columns are only data, add --columns-are-data"


class Prompt(NamedTuple):
    place: str
    record: dict[str, Any]  # as it was given: it comes back with the answer
    fields: dict[str, Any]  # those that ask for something, with "messages", or a "prompt" of text or token ids
    params: SamplingParams = SamplingParams()  # it and the next are set by `encode_prompts`
    ids: list[int] = []  # noqa: RUF012 (it is replaced, never changed)
    error: str | None = None  # why it gets no answer

    @property
    def is_batch_line(self) -> bool:
        """In OpenAI's batch format, even if a faulty one."""
        record = self.record
        has_body = isinstance(record.get("body"), dict) or ("custom_id" in record and "url" in record)
        return has_body and record.get("prompt") is None and record.get("messages") is None

    @property
    def last_text(self) -> str:
        if "messages" in self.fields:
            return read_chat(self.fields["messages"]).messages[-1]["content"]
        return str(self.fields["prompt"])


def read_prompts(arguments: list[str], file: Path | None, *, jsonl: bool, columns_are_data: bool) -> list[Prompt]:
    """The prompts on the command line, then those in the file."""
    lines = [(f"prompt {number}", text, False) for number, text in enumerate(arguments, start=1)]
    lines += [] if file is None else _read_lines(file, jsonl)
    if not lines:
        raise CommandError("no prompts: give them after the model, or with --file")
    prompts = []
    for place, line, is_json in lines:
        prompt = Prompt(place, {}, {})
        try:
            with failing_as(place):
                record = parse_json(line) if is_json else {"prompt": line}
            prompt = prompt._replace(record=record if isinstance(record, dict) else {})
            prompt = prompt._replace(fields=_fields_of(prompt, columns_are_data))
        except CommandError as error:
            prompt = prompt._replace(error=str(error))
        prompts.append(prompt)
    return prompts


def check_worth_running(prompts: list[Prompt], arguments: int) -> None:
    """A job ends at once for a bad prompt on the command line, or if no line is good."""
    errors = [prompt.error for prompt in prompts]
    for error in errors if all(errors) else errors[:arguments]:
        if error is not None:
            raise CommandError(error)


def encode_prompts(
    prompts: list[Prompt], model: TextModel, common: SamplingParams, now: datetime, *, chat: bool | None, as_json: bool
) -> list[Prompt]:
    """With `chat`, a text becomes a user's turn, and otherwise it is continued. None goes by the tokenizer."""
    tokenizer, config = model.vocabulary.tokenizer, model.config.get_text_config()
    if chat and not tokenizer.chat_template:
        raise CommandError("--chat needs a chat template, and the tokenizer has none: leave it out, or use --tokenizer")
    chat = bool(tokenizer.chat_template) if chat is None else chat
    positions = longest_sequence(config) if getattr(config, "max_position_embeddings", None) else None
    encoder, encoded = PromptEncoder(model.vocabulary, positions, now), []
    for index, prompt in enumerate(prompts):
        # With a seed, each prompt takes the next one, so equal prompts get different answers.
        defaults = common if common.seed is None else replace(common, seed=(common.seed + index) % 2**64)
        try:
            if prompt.error is None:
                prompt = _encoded(prompt, defaults, encoder, model, chat, as_json)
        except CommandError as error:
            prompt = prompt._replace(error=str(error))
        encoded.append(prompt)
    return encoded


def _read_lines(file: Path, jsonl: bool) -> list[tuple[str, str, bool]]:
    try:
        with open_lines(file, jsonl) as (is_json, numbered):
            lines = [(f"line {at} of '{file}'", line.strip(), is_json) for at, line in numbered if line.strip()]
    except OSError as error:
        raise CommandError(f"cannot read the prompt file '{file}': {error.strerror}") from error
    except ValueError as error:
        raise CommandError(str(error)) from error
    if not lines:
        raise CommandError(f"the prompt file '{file}' is empty")
    return lines


def _fields_of(prompt: Prompt, columns_are_data: bool) -> dict[str, Any]:
    """In a line of OpenAI's batch format they are those of its body."""
    record, names = prompt.record, {*PROMPT_FIELDS, *(() if columns_are_data else SETTINGS)}
    with failing_as(f"{prompt.place} is not UTF-8"):
        json.dumps(record, ensure_ascii=False).encode()
    fields = {name: value for name, value in record.items() if name in names and value is not None}
    with failing_as(prompt.place):
        if not prompt.is_batch_line:
            fields = with_checked_prompt(fields)
        elif fields:
            raise ValueError(f'"{next(iter(fields))}" is outside the body')
        elif not isinstance(record.get("body"), dict):
            raise ValueError(f'"body" is {record.get("body")!r:.40}, expected an object')
        else:
            fields = fields_of_body(record.get("url"), record["body"])
    if isinstance(text := fields.get("prompt"), str) and not text.strip():
        raise CommandError(f"{prompt.place} is empty")
    return fields


def _encoded(
    prompt: Prompt, defaults: SamplingParams, encoder: PromptEncoder, model: TextModel, chat: bool, as_json: bool
) -> Prompt:
    fields, is_body = prompt.fields, prompt.is_batch_line
    with failing_as(prompt.place):
        with _hinting_at_columns(prompt, ValueError):
            params = params_of(fields, defaults)
            if fields.get("echo") and not (is_body and as_json):
                raise ValueError('"echo" is for a batch line, with --json or --output: use "prompt_logprobs"')
        _check_answer_fits(prompt, params, as_json)
        with _hinting_at_columns(prompt, UnreadFieldError):
            ids = encoder.ids(fields, chat and not is_body, params)
        model.vocabulary.check("the prompt", ids)
        checked_stop_tokens(params, model.vocabulary)
        if params.json_schema is not None:
            Grammar(params.json_schema, model.vocabulary)
        if params.prompt_logprobs and model.why_no_engine is not None:
            raise ValueError(f"a prompt's log-probabilities need the Engine: {model.why_no_engine}")
    try:
        encoder.check_fit(prompt.place, ids, params)
    except ValueError as error:
        raise CommandError(str(error)) from error
    return prompt._replace(params=params, ids=ids)


def _check_answer_fits(prompt: Prompt, params: SamplingParams, as_json: bool) -> None:
    """The output must have a place for all that was asked for."""
    asked = [name for name in ("logprobs", "top_logprobs", "prompt_logprobs") if getattr(params, name)]
    if asked and not as_json:
        raise ValueError(f'"{asked[0]}" needs --json or --output')
    if prompt.is_batch_line:
        if params.prompt_logprobs and not prompt.fields.get("echo"):
            raise ValueError('--prompt-logprobs has no place in the response: set "echo" and "logprobs" in the body')
        return
    own = ["samples"] if params.n > 1 else ["text", "token_ids", "finish_reason", *asked]
    for name in own + ["prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"] * params.prompt_logprobs:
        if prompt.record.get(name) is not None and name not in prompt.fields:
            raise ValueError(f'"{name}" is a field of the answer, and would be lost: rename it')


@contextmanager
def _hinting_at_columns(prompt: Prompt, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ValueError(str(error) if prompt.is_batch_line else f"{error}. {_COLUMNS_HINT}") from error
