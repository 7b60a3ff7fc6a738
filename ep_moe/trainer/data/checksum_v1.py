"""Recomputes the `data_checksum` of a version 1 run file, to show that such a run resumes on the same data.

It tokenizes exactly as version 1 did, so its results must never change. Training does not use these tokens.
"""

import os
import re
import zlib
from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ep_moe._utils.lines import JSON_SUFFIXES, parse_json
from ep_moe.trainer.data.packing import hold_out, pack

_ESCAPED = re.compile("\U000ffffd(\\d+)\U000ffffd")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def checksum_v1(
    paths: list[Path], tokenizer: Any, started: datetime, seq_len: int, eval_fraction: float, seed: int
) -> tuple[int, int]:
    """The checksum, and the number of training sequences. `eval_fraction` is 0 for a run with `--eval-data`."""
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    names = sorted(special, key=lambda name: (-len(name), name))
    checksum, lengths = 0, []
    for number, (path, source) in enumerate(chain.from_iterable(map(_sources, paths))):
        try:
            record = parse_json(source) if path.suffix.lower() in JSON_SUFFIXES else {"text": source}
            is_text = record.get("text") is not None
            ids = _text(record["text"], tokenizer) if is_text else _chat(record, tokenizer, started, names)
        except Exception as error:  # a chat template may raise any kind
            raise ValueError(f"{path} is not the data that the run began with, which it could read: {error}") from error
        tokens = np.array(ids, dtype=np.int32)
        chunks = (tokens[start + 1 : start + 1 + seq_len] for start in range(0, len(tokens) - 1, seq_len))
        lengths += [len(targets) for targets in chunks if (targets >= 0).any()]
        checksum += zlib.crc32(tokens.tobytes(), number)
    kept, held = hold_out(len(lengths), eval_fraction, seed)
    return checksum + len(held), len(pack(kept, np.array(lengths, dtype=np.int64)[kept], seq_len))


def _sources(path: Path) -> Iterator[tuple[Path, str]]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        if path.suffix.lower() in JSON_SUFFIXES:
            yield from ((path, line.strip()) for line in file if line.strip())
            return
        lines, size = [], 0
        for line in file:
            lines.append(line)
            if (size := size + len(line)) >= 1 << 20:
                if (block := "".join(lines)).strip():
                    yield path, block
                lines, size = [], 0
        if block := "".join(lines).rstrip():
            yield path, block


def _text(text: str, tokenizer: Any) -> list[int]:
    ids = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"] if text else []
    return [*ids, tokenizer.eos_token_id] if ids and tokenizer.eos_token_id not in (None, ids[-1]) else ids


def _chat(record: dict[str, Any], tokenizer: Any, started: datetime, names: list[str]) -> list[int]:
    def escape(content: str) -> str:
        pattern = "|".join(map(re.escape, names)) or "(?!)"
        return re.sub(pattern, lambda name: f"\U000ffffd{names.index(name[0])}\U000ffffd", content)

    messages = [message | {"content": escape(message["content"])} for message in record["messages"]]
    tools = record.get("tools")
    template = _TODAY.sub(lambda call: repr(started.strftime(call[2])), tokenizer.get_chat_template(tools=tools))

    def render(count: int, **options: bool) -> str:
        return tokenizer.apply_chat_template(messages[:count], tools, chat_template=template, tokenize=False, **options)

    text = render(len(messages))
    is_target = np.zeros(len(text) + 1, dtype=bool)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(os.path.commonprefix([text, render(index, add_generation_prompt=True)]))  # noqa: RUF071
            is_target[start : _end_of_answer(text, start, render(index + 1), message["content"])] = True

    tokens, start = [], 0
    for index, part in enumerate(_ESCAPED.split(text)):
        escaped = index % 2 == 1
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = tokenizer(names[int(part)] if escaped else part, split_special_tokens=escaped, **options)
        for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            tokens.append(token if is_target[start if escaped else start + end - 1] else ~token)
        start += len(part) + 2 * escaped
    return tokens


def _end_of_answer(text: str, start: int, up_to_it: str, content: str) -> int:
    if text.startswith(up_to_it):
        return len(up_to_it)
    last_line = content.strip().rpartition("\n")[2]
    end = text.index(last_line, start) + len(last_line)
    marker = re.match(r"\s*<[^<>]*>", text[end:])
    return end + (marker.end() if marker else 0)
