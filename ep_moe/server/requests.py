"""From the bytes of a request to its prompts and parameters, in threads beside the event loop."""

import asyncio
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, datetime
from queue import SimpleQueue
from typing import Any, NamedTuple

from ep_moe.engine import SamplingParams
from ep_moe.engine.requests import checked_stop_tokens
from ep_moe.hf.chat.messages import read_chat
from ep_moe.hf.chat.template import ChatEncoder
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.protocol.encoding import PromptEncoder
from ep_moe.protocol.fields import CHAT_URL, fields_of_body, params_of, sampling_of
from ep_moe.server.chats import fitted
from ep_moe.server.errors import ApiError
from ep_moe.server.messages import Model
from ep_moe.server.router import Prompt
from ep_moe.server.settings import Settings

_THREADS = 2  # for large bodies, and as many for the others, which so never wait behind a large one
_LARGE = 1 << 16  # bytes
_TEXT_TOKENS = 16  # OpenAI's default for a text completion
# These cost time in every step, and all requests would wait.
_MOST_ITEMS = {"stop": 64, "stop_token_ids": 1024, "logit_bias": 1024}
_LONGEST_SCHEMA = 65_536  # characters
_MOST_ECHOED = 2**21  # tokens and their alternatives: each takes about 150 bytes while the answer is built
_REFUSED = "cache_salt", "return_token_ids"  # they mean nothing in a file, but would of a server


class Request(NamedTuple):
    is_chat: bool
    prompts: list[Prompt]
    echoed: list[str | list[int]] | None  # the prompts as they came
    tools: list[dict[str, Any]] | None
    stream: bool
    include_usage: bool
    most_calls: int | None = None


class RequestReader:
    def __init__(self, model: Model, max_seq_len: int, settings: Settings, parses_calls: bool) -> None:
        self._defaults, self._max_seq_len = model.defaults, max_seq_len
        self._settings, self._parses_calls = settings, parses_calls
        # A tokenizer keeps the options of a call as its state, so threads cannot share one.
        self._copies: SimpleQueue[Vocabulary] = SimpleQueue()
        for _ in range(2 * _THREADS):
            self._copies.put(pickle.loads(model.vocabulary))
        self._own = threading.local()
        self._pools = {
            is_large: ThreadPoolExecutor(_THREADS, initializer=self._take_copy) for is_large in (False, True)
        }

    async def read(self, url: str, raw: bytes) -> Request:
        try:
            return await asyncio.wrap_future(self._pools[len(raw) > _LARGE].submit(self._read, url, raw))
        except (ValueError, TypeError) as error:
            raise ApiError(400, str(error)) from error
        except RecursionError as error:
            raise ApiError(400, "the body is nested too deeply") from error

    def _take_copy(self) -> None:
        self._own.vocabulary, self._own.day = self._copies.get(), None
        self._own.chats = ChatEncoder(self._own.vocabulary.tokenizer)

    def _encoder(self) -> PromptEncoder:
        own = self._own
        if own.day != date.today():  # some chat templates show it
            own.day, own.encoder = date.today(), PromptEncoder(own.vocabulary, self._max_seq_len, datetime.now())
        return own.encoder

    def _read(self, url: str, raw: bytes) -> Request:
        body, is_chat = _parsed(raw), url == CHAT_URL
        if body.get("model") not in (None, name := self._settings.model_name):
            raise ApiError(404, f"the model is {body['model']!r:.80}, but this server has {name!r}", "model_not_found")
        needed = "messages" if is_chat else "prompt"
        if body.get(needed) in (None, []):
            raise ValueError(f'the body has no "{needed}"')
        for name in _REFUSED:
            if body.get(name):
                raise ValueError(f'the body has "{name}", which ep-moe cannot apply')
        given = [body["messages"]] if is_chat else _prompts_of(body["prompt"])
        if is_chat and body.get("tool_choice") == "none":
            body["tools"] = None
        if one_call := is_chat and body.get("parallel_tool_calls") is False:
            del body["parallel_tool_calls"]
        fields = fields_of_body(url, body | {needed: given[0]})
        params, is_open_ended = self._params(fields, is_chat)
        if (samples := len(given) * params.n) > (most := self._settings.max_queue):
            raise ValueError(f"the request has {samples} samples, and the queue holds {most}: split it")
        tools = None
        if is_chat:
            chat = read_chat(fields["messages"], fields.get("tools"))
            fields |= fitted(chat, self._own.chats, str(self._own.vocabulary.tokenizer.chat_template))
            given, tools = [fields["messages"]], fields["tools"]
        if tools and not self._parses_calls:
            raise ValueError(
                'ep-moe does not know how this model writes tool calls: leave out "tools", or start the server with '
                "--response-template"
            )
        if tools and params.json_schema is not None:
            raise ValueError('"response_format" holds from the first token, and leaves no way to call "tools"')
        prompts = [self._prompt(fields | {needed: each}, params, is_open_ended) for each in given]
        echoed = sum(len(ids) for ids, _ in prompts) * params.n * (1 + params.top_logprobs) if fields.get("echo") else 0
        if echoed > _MOST_ECHOED:
            raise ValueError(
                f'"echo" would list {echoed:,} tokens, expected at most {_MOST_ECHOED:,}: split the request'
            )
        most_calls = 0 if not tools else 1 if one_call else None
        return Request(is_chat, prompts, given if fields.get("echo") else None, tools, *_streaming(body), most_calls)

    def _params(self, fields: dict[str, Any], is_chat: bool) -> tuple[SamplingParams, bool]:
        """And whether the request leaves the answer's length to the server."""
        longest = self._max_seq_len if is_chat else _TEXT_TOKENS
        params = params_of(fields, replace(self._defaults, max_tokens=longest))
        for name, most in _MOST_ITEMS.items():
            if (count := len(getattr(params, name) or ())) > most:
                raise ValueError(f'"{name}" has {count} items, expected at most {most}')
        if (length := len(json.dumps(params.json_schema))) > _LONGEST_SCHEMA:
            raise ValueError(f"the JSON schema has {length:,} characters, expected at most {_LONGEST_SCHEMA:,}")
        checked_stop_tokens(params, self._own.vocabulary)
        return params, "max_tokens" not in sampling_of(fields, params.temperature)

    def _prompt(self, fields: dict[str, Any], params: SamplingParams, is_open_ended: bool) -> Prompt:
        ids = self._encoder().ids(fields, False, params)
        if not ids:
            raise ValueError("the prompt is empty")
        wanted, room = max(params.min_tokens, 1) if is_open_ended else params.max_tokens, self._max_seq_len - len(ids)
        if wanted > room:
            message = (
                f"the prompt has {len(ids)} tokens, which with {wanted} new ones is past the maximum context length"
            )
            raise ApiError(400, f"{message}, {self._max_seq_len}", "context_length_exceeded")
        self._own.vocabulary.check("the prompt", ids)
        return ids, params if params.max_tokens <= room else replace(params, max_tokens=room)


def _parsed(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw.decode("utf-8-sig"))
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # half a surrogate pair, or NaN
    except ValueError as error:
        raise ValueError(f"the body is not JSON in UTF-8: {error}") from error
    if not isinstance(body, dict):
        raise ValueError(f"the body is {body!r:.40}, expected a JSON object")
    return body


def _prompts_of(given: Any) -> list[Any]:
    def is_one(prompt: Any) -> bool:
        are_ids = isinstance(prompt, list) and bool(prompt) and all(type(item) is int for item in prompt)
        return are_ids or isinstance(prompt, str)

    if is_one(given):
        return [given]
    if isinstance(given, list) and all(map(is_one, given)):
        return given
    raise ValueError(f'"prompt" is {given!r:.40}, expected a string, a list of token ids, or a list of those')


def _streaming(body: dict[str, Any]) -> tuple[bool, bool]:
    options = body.get("stream_options") or {}
    if not isinstance(options, dict):
        raise ValueError(f'"stream_options" is {options!r:.40}, expected an object')
    for name, value in (("stream", body.get("stream")), ("include_usage", options.get("include_usage"))):
        if not isinstance(value, bool | None):
            raise ValueError(f'"{name}" is {value!r:.40}, expected true or false')
    return bool(body.get("stream")), bool(options.get("include_usage"))
