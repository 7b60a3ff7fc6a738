"""Splits an answer into content, reasoning and tool calls as it grows, by transformers' response template."""

import json
import re
import uuid
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from ep_moe.engine import Completion, SamplingParams
from ep_moe.hf.chat.messages import REASONING_FIELDS
from ep_moe.hf.chat.tokenizing import any_of
from ep_moe.models.loading.vocabulary import Detokenizer, Vocabulary
from ep_moe.protocol.formats import known_template

_CALLS = "tool_calls"
_TEXTS = {"content": "content"} | dict.fromkeys(REASONING_FIELDS, "reasoning_content")  # to their names in a message
_SPELT = "\ufdd0"  # a noncharacter. Inside a special token's name, it shows that ordinary tokens spelt it.


class Piece(NamedTuple):
    """A token of an answer, with the text that it releases."""

    token_id: int | None
    text: str
    finish_reason: str | None = None


def own_template(vocabulary: Vocabulary) -> Any:
    """The model's response template, or None."""
    return getattr(vocabulary.tokenizer, "response_template", None) or known_template(vocabulary)


def check_template(template: Any) -> None:
    from transformers.utils.chat_parsing import ResponseParser

    if not isinstance(template, dict):
        raise ValueError(f"it is {template!r:.40}, expected an object")
    ResponseParser(template, prefix="")
    if unknown := template["fields"].keys() - {_CALLS, *_TEXTS}:
        raise ValueError(f'it has the field "{min(unknown)}", for which a message has no place')


class Template:
    """A model's response template, with the special tokens that an answer's text leaves out but the template reads."""

    def __init__(self, spec: dict[str, Any], vocabulary: Vocabulary) -> None:
        self.spec, self.vocabulary, self.has_calls = spec, vocabulary, _CALLS in spec["fields"]
        added = vocabulary.tokenizer.added_tokens_decoder
        self.hidden: dict[int | None, str] = {
            index: token.content for index, token in added.items() if not vocabulary.decode([index])
        }
        self.markers = {index for index, token in added.items() if token.content in vocabulary.markers}
        names = [*self.hidden.values(), *vocabulary.markers]
        self.any_hidden, self.longest_hidden = re.compile(any_of(names)), max(map(len, names), default=0)


class MessageParser:
    """For one sample. A call that is cut off or malformed is never completed or repaired: it comes back as content."""

    def __init__(
        self, template: Template, prompt: list[int], params: SamplingParams, tools: Any, most_calls: int | None = None
    ) -> None:
        self._template, vocabulary = template, template.vocabulary
        self._most_calls = most_calls
        # With stop strings the text lags behind the tokens, so a special token waits for the text before it.
        self._ahead = Detokenizer(vocabulary, prompt) if params.stop else None
        self._specials: deque[tuple[int, str]] = deque()  # each behind so many characters
        self._characters = 0
        self._marker_ends: set[int] = set()  # of the special tokens that the text keeps
        self._recent = ""  # the end of the ordinary text
        self._call_text = ""  # between the markers of the call that is open
        self._unstripped: set[str] = set()
        self._unread = ""  # the text since the last that went into the message
        self._spaces: dict[str, str] = {}  # of each text that has begun: the whitespace at its end, held back
        self._delta: dict[str, Any] = {}
        self.calls = 0
        try:
            self._parser = vocabulary.tokenizer.get_response_parser(template.spec, prefix=prompt, tools=tools)
        except Exception:  # the prompt ends in a message that breaks the template
            self._parser = None
        for event in self._parser.initial_events if self._parser else ():
            if event["type"] == "region_chunk" and event["field"] in _TEXTS and event["text"].strip():
                self._spaces[_TEXTS[event["field"]]] = ""  # the answer goes on with it

    def add(self, outputs: Iterable[Piece]) -> dict[str, Any]:
        """What they add to the message, as the delta of a stream."""
        self._delta = {}
        for output in outputs:
            if (special := self._template.hidden.get(output.token_id)) is not None:
                self._specials.append((self._ahead.characters if self._ahead else self._characters, special))
            elif self._ahead is not None and output.token_id is not None:
                self._ahead.add(output.token_id)
            text = output.text
            if output.token_id in self._template.markers:
                self._marker_ends.add(self._ahead.characters if self._ahead else self._characters + len(text))
            while self._specials and (before := self._specials[0][0] - self._characters) <= len(text):
                self._feed(self._marked(text[:before]) + self._specials.popleft()[1])
                text, self._characters, self._recent = text[before:], self._characters + before, ""
            self._feed(self._marked(text))
            self._characters += len(text)
            if output.finish_reason is not None:
                has_ended_itself = self._ahead is None or output.token_id in self._template.vocabulary.end_tokens
                self._finish(is_whole=output.finish_reason == "stop" and has_ended_itself)
        return self._delta

    def _marked(self, text: str) -> str:
        """A model that quotes a special token's name ends nothing, and begins no call."""
        seen, start = self._recent + text, len(self._recent)
        self._recent = seen[-self._template.longest_hidden - 1 :]
        for name in reversed(list(self._template.any_hidden.finditer(seen))):
            if (last := name.end() - 1 - start) >= 0 and self._characters + last + 1 not in self._marker_ends:
                text = text[:last] + _SPELT + text[last:]
        return text

    def _feed(self, text: str) -> None:
        self._unread += text
        try:
            for event in self._parser.feed(text) if self._parser and text else ():
                self._take(event)
        except Exception:  # a template's content parsers raise all kinds on what a model may write
            self._parser = None
        if self._parser is None:
            self._give_up()

    def _finish(self, is_whole: bool) -> None:
        try:
            for event in self._parser.finalize()[1] if self._parser else ():
                if event["type"] == "region_close" and event["field"] == _CALLS and not is_whole:
                    raise ValueError("the call was cut off")
                self._take(event)
        except Exception:
            self._give_up()
        if is_whole and not ("content" in self._spaces or self.calls):  # it was outside the template's fields
            self._give_up()
        for name in () if self.calls else self._unstripped:
            self._show(name, self._spaces.get(name, ""))

    def _give_up(self) -> None:
        self._write("content", self._unread)
        self._unread = ""

    def _take(self, event: dict[str, Any]) -> None:
        name = event["field"]
        field = self._template.spec["fields"][name]
        is_plain = name in _TEXTS and field.get("content", "text") == "text" and "transform" not in field
        if event["type"] == "region_chunk" and is_plain:
            self._write(_TEXTS[name], event["text"], field.get("content_args", {}).get("strip", True))
            self._unread = self._unread.partition(event["text"])[2]
        elif event["type"] == "region_chunk" and name == _CALLS:
            self._call_text += event["text"]
        elif event["type"] == "region_close":
            value = event["value"]
            if name == _CALLS:
                _check_tags(self._call_text, field)
                self._call_text = ""
                self._call(value if isinstance(value, list) else [value])
            elif not is_plain:
                self._write(_TEXTS[name], value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            # What follows the marker may be the start of a call, which must come back whole if it is malformed.
            closing = _closing(field, self._unread)
            self._unread = self._unread[closing.end() :] if closing else self._unread if is_plain else ""

    def _write(self, name: str, text: str, strip: bool = True) -> None:
        text = self._template.any_hidden.sub("", text).replace(_SPELT, "")
        text = self._spaces[name] + text if name in self._spaces else text.lstrip() if strip else text
        if not strip:
            self._unstripped.add(name)
        if text:
            self._show(name, shown := text.rstrip())
            self._spaces[name] = text[len(shown) :]

    def _show(self, name: str, text: str) -> None:
        if text:
            self._delta[name] = self._delta.get(name, "") + text

    def _call(self, calls: list[Any]) -> None:
        if self._most_calls == 0:
            raise ValueError("the client expects no call")
        for function in [_function_of(call) for call in calls]:
            if self.calls == self._most_calls:
                return
            call = {"index": self.calls, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            self._delta.setdefault(_CALLS, []).append(call | {"function": function})
            self.calls += 1


def whole_message(delta: dict[str, Any]) -> dict[str, Any]:
    """From the one delta of a stream that holds it all."""
    message = {"role": "assistant", "content": ""} | delta | {"refusal": None}
    for call in delta.get(_CALLS, ()):
        del call["index"]
        message["content"] = message["content"] or None
    return message


def parsed_choice(template: Template, done: Completion, params: SamplingParams, tools: Any) -> dict[str, Any]:
    """The message and the finish reason that a stream of this completion would add up to."""
    detokenizer, text, pieces, start = Detokenizer(template.vocabulary, done.prompt_token_ids), done.text or "", [], 0
    for token in done.token_ids[:-1]:
        detokenizer.add(token)
        pieces.append(Piece(token, text[start : (start := detokenizer.characters)]))
    parser = MessageParser(template, done.prompt_token_ids, params, tools)
    message = whole_message(parser.add([*pieces, Piece(done.token_ids[-1], text[start:], done.finish_reason)]))
    has_called = done.finish_reason == "stop" and parser.calls
    return {"message": message, "finish_reason": "tool_calls" if has_called else done.finish_reason}


def _closing(field: dict[str, Any], text: str) -> Any:
    """The first match of the field's closing marker, or None."""
    import regex  # the templates' dialect. transformers depends on it.

    names = field.get("close", [])
    pattern = field.get("close_pattern") or any_of([names] if isinstance(names, str) else names)
    return regex.search(pattern, text, flags=regex.DOTALL)


def _check_tags(text: str, field: dict[str, Any]) -> None:
    """transformers skips whatever is no whole tag, and the call would lack that argument."""
    if field.get("content") == "xml-inline":
        import regex

        rest = regex.sub(field["content_args"]["tag_pattern"], "", text, flags=regex.DOTALL)
        if re.sub(r"</[\w:]+>", "", rest).strip():
            raise ValueError("the call has text outside its arguments")


def _function_of(call: Any) -> dict[str, str]:
    function = call.get("function", call)
    name, arguments = function["name"], function.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    has_other_arguments = "arguments" not in function and len(function) > 1
    if not (isinstance(name, str) and name and isinstance(arguments, dict)) or has_other_arguments:
        raise ValueError("a call needs a name, and an object of arguments")
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return {"name": name, "arguments": written.replace(_SPELT, "")}
