"""From a request's text, chat or token ids to the ids of its prompt."""

import json
from datetime import datetime
from itertools import groupby
from typing import Any

from ep_moe.engine import SamplingParams
from ep_moe.hf.chat.messages import Message, read_chat
from ep_moe.hf.chat.template import ChatEncoder
from ep_moe.models.loading.vocabulary import Vocabulary, is_far_too_long
from ep_moe.protocol.fields import TEMPLATE_FIELDS
from ep_moe.protocol.formats import past_the_reasoning


class UnreadFieldError(ValueError):
    """A field is meant for the chat template, which never reads it."""


class PromptEncoder:
    """`positions` is the most tokens in a prompt and its answer, if there is a limit. Some templates show `now`."""

    def __init__(self, vocabulary: Vocabulary, positions: int | None, now: datetime) -> None:
        self._vocabulary, self._positions = vocabulary, positions
        self._chats = ChatEncoder(vocabulary.tokenizer, now)
        self._never_thinks = "think" not in str(vocabulary.tokenizer.chat_template)

    def ids(self, fields: dict[str, Any], chat: bool, params: SamplingParams) -> list[int]:
        """With `chat`, a text becomes a user's turn, and otherwise it is continued."""
        prompt = fields.get("prompt")
        if prompt is None or (chat and isinstance(prompt, str)):
            ids = self._chat(fields.get("messages") or [{"role": "user", "content": prompt}], fields)
            # A schema holds from the first token.
            return ids if params.json_schema is None else past_the_reasoning(ids, self._vocabulary.tokenizer)
        for name in ("tools", "chat_template_kwargs", *TEMPLATE_FIELDS, "add_generation_prompt"):
            if fields.get(name):
                raise ValueError(f'"{name}" is for the chat template, but this prompt is continued without one')
        if isinstance(prompt, list):
            return prompt
        self._check_length(prompt)
        return self._vocabulary.ids_of(prompt, fields.get("add_special_tokens", True))

    def check_fit(self, name: str, ids: list[int], params: SamplingParams) -> None:
        if not ids:
            raise ValueError(f"the model's tokenizer turns {name} into no tokens")
        if self._positions and len(ids) + params.max_tokens > self._positions:
            raise ValueError(
                f"{name} has {len(ids)} tokens, which with {params.max_tokens} new ones is past the model's "
                f"{self._positions} positions"
            )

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
            rendered = self._chats.prompt(_in_order_of_calls(chat.messages), chat.tools, variables)
        except ValueError as error:
            if unread := [name for name in own if f'"{name}", which the chat template never reads' in str(error)]:
                raise UnreadFieldError(f'the chat template never reads "{unread[0]}"') from error
            raise
        self._check_length(rendered.text)
        return self._chats.ids(rendered)

    def _check_length(self, text: str) -> None:
        if self._positions and is_far_too_long(self._vocabulary.tokenizer, text, self._positions):
            raise ValueError(f"its {len(text):,} characters are past the model's {self._positions} positions")


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """A result names its call by an id, but most templates write no ids, so the model pairs them by their order."""
    ordered: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        own = list(run)
        if role == "tool" and ordered:
            places = {str(call.get("id")): at for at, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if all(str(result.get("tool_call_id")) in places for result in own):
                own.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += own
    return ordered
