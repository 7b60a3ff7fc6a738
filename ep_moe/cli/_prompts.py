"""From the user's text and JSONL to token ids and parameters."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ep_moe.cli._errors import CommandError, failing_as
from ep_moe.engine import SamplingParams
from ep_moe.models.settings import longest_sequence
from ep_moe.training._run.documents import JSON_SUFFIXES, check_messages, parse_json

ANSWER_FIELDS = ("text", "token_ids", "finish_reason", "logprobs")
_OWN_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "ignore_eos")
# Other programs' settings, which would seem to have applied when they came back with the answer.
_FOREIGN_SETTINGS = ("max_new_tokens", "stop", "n", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Prompt(NamedTuple):
    place: str
    record: dict[str, Any]  # has "prompt" or "messages", and comes back with the answer

    @property
    def settings(self) -> dict[str, Any]:
        return {name: self.record[name] for name in _OWN_SETTINGS if self.record.get(name) is not None}


def collect_prompts(arguments: list[str], file: Path | None, jsonl: bool) -> list[Prompt]:
    """The prompts on the command line, then those in the file."""
    prompts = [Prompt(f"prompt {number}", {"prompt": text}) for number, text in enumerate(arguments, start=1)]
    if file is not None:
        read = _record if jsonl or file.suffix.lower() in JSON_SUFFIXES else _text
        for number, line in _read_lines(file):
            place = f"line {number} of '{file}'"
            with failing_as(place):
                prompts.append(Prompt(place, read(line)))
    for place, record in prompts:
        if record.get("messages") is None and not record["prompt"].strip():
            raise CommandError(f"{place} is empty")
        with failing_as(f"{place} is not UTF-8"):
            json.dumps(record, ensure_ascii=False).encode()
    if not prompts:
        raise CommandError("no prompts: give them after the model, or with --file")
    return prompts


def params_of(prompts: list[Prompt], common: SamplingParams) -> list[SamplingParams]:
    """With a seed, each prompt takes the next one, so equal prompts get different answers."""
    params = []
    for index, prompt in enumerate(prompts):
        with failing_as(prompt.place):
            seed = None if common.seed is None else (common.seed + index) % 2**64
            params.append(replace(replace(common, seed=seed), **prompt.settings))
    return params


def encode_prompts(tokenizer: Any, prompts: list[Prompt], chat: bool) -> list[list[int]]:
    """With `chat`, a text becomes a user's turn if the tokenizer has a chat template. Otherwise it is continued."""
    encoded = []
    for place, record in prompts:
        messages = record.get("messages")
        if messages is None and chat and tokenizer.chat_template:
            messages = [{"role": "user", "content": record["prompt"]}]
        if messages is None:
            ids = tokenizer(record["prompt"], verbose=False)["input_ids"]
        elif not tokenizer.chat_template:
            raise CommandError(f'{place} has "messages", but the tokenizer has no chat template')
        else:
            with failing_as(f"the model's chat template fails on {place}"):
                options = {"tools": record.get("tools"), "add_generation_prompt": True, "return_dict": True}
                ids = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        if not ids:
            raise CommandError(f"the model's tokenizer turns {place} into no tokens")
        encoded.append(ids)
    return encoded


def check_fit(config: Any, prompts: list[Prompt], encoded: list[list[int]], params: list[SamplingParams]) -> None:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) and longest_sequence(config)
    for prompt, ids, own in zip(prompts, encoded, params, strict=True):
        if limit and len(ids) + own.max_tokens > limit:
            raise CommandError(
                f"{prompt.place} has {len(ids)} tokens, which with {own.max_tokens} new ones is past the model's "
                f"{limit} positions"
            )
        if wrong := [token for token in (*ids, *own.stop_token_ids) if not 0 <= token < config.vocab_size]:
            raise CommandError(f"{prompt.place} has the id {wrong[0]}, outside the model's {config.vocab_size} tokens")


def _record(line: str) -> dict[str, Any]:
    record = parse_json(line)
    if not isinstance(record, dict) or (record.get("prompt") is None) == (record.get("messages") is None):
        raise ValueError('expected an object with either "prompt" or "messages"')
    if taken := [name for name in ANSWER_FIELDS if name in record]:
        raise ValueError(f'"{taken[0]}" is a field of the answer, and would be lost: rename it')
    if foreign := [name for name in _FOREIGN_SETTINGS if name in record]:
        raise ValueError(f'"{foreign[0]}" would have no effect: rename it, or use one of {", ".join(_OWN_SETTINGS)}')
    if record.get("messages") is not None:
        check_messages(record["messages"])
        if not record["messages"] or record["messages"][-1]["role"] == "assistant":
            raise ValueError("expected a chat that ends with a message for the assistant to answer")
    elif not isinstance(record["prompt"], str):
        raise ValueError(f'"prompt" is {record["prompt"]!r:.40}, expected a string')
    return record


def _text(line: str) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if line.startswith("{") and json.loads(line).keys() & {"prompt", "messages"}:
            raise ValueError("it looks like JSONL, but the file is read as text: add --jsonl")
    return {"prompt": line}


def _read_lines(file: Path) -> list[tuple[int, str]]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read the prompt file '{file}': {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(f"the prompt file '{file}' is not UTF-8 (line {line}): save it as UTF-8") from error
    if "\0" in text:  # UTF-16 can pass for UTF-8
        raise CommandError(f"the prompt file '{file}' is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    # Not splitlines, which also breaks at form feeds and Unicode separators inside a prompt.
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise CommandError(f"the prompt file '{file}' is empty")
    return lines
