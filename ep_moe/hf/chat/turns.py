"""Finds what the model writes in a rendered chat: each assistant turn, from its prompt to the token that ends it.

The trace says which output belongs to which message, and probes show how the template opens and closes a turn. As a
check, the turns are also found in the tagged chat: each must hold all strings of its message, and none of another.
"""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ep_moe.hf.chat.messages import Message
from ep_moe.hf.chat.template import ANSWER, CALL, RESULT, USER, ChatTemplate, Tagged
from ep_moe.hf.chat.tracing import Trace

# A template that has no loop over the messages, and no generation blocks, runs twice for each answer.
MAX_UNTRACED_MESSAGES = 200

Span = tuple[int, int]


class Turn(NamedTuple):
    message: int
    spans: list[Span]  # several if the template writes the tools' results inside the turn
    ends: list[str]  # the token that ends each, if it is one
    appended: str = ""  # the end of the turn, where the template does not write it


class _Tail(NamedTuple):
    """What the template writes after the last string of a probe's first answer."""

    inside: str  # as part of that message
    outside: str  # the rest of the output


class TurnFinder:
    def __init__(self, template: ChatTemplate, marker: re.Pattern[str], eos: str | None) -> None:
        """`marker` matches an added token, or a tag such as `<end>`."""
        self._template, self._marker, self._eos = template, marker, eos
        self._atom = re.compile(rf"{marker.pattern}|\w+|.", re.S)
        self._spaced_marker = re.compile(rf"\s*(?:{marker.pattern})")
        self._prompts: dict[str, list[str]] = {}

    def find(self, messages: list[Message], tools: object, trace: Trace, tagged: Tagged) -> list[Turn]:
        """The turns to train on. `trace` and `tagged` are the template's output for these messages."""
        turns = self._turns(messages, trace, lambda n: self._template.render(messages[:n], tools))
        tagged_turns = self._turns(messages, tagged.trace, lambda n: self._template.tagged(messages[:n], tools).trace)
        offsets: dict[int, list[list[int]]] = {}
        for number, found in tagged.trace.tags.items():
            offsets.setdefault(tagged.parts[number // 2].message, []).append(found)
        starts = sorted(
            (offset, tagged.parts[number // 2].message)
            for number, found in tagged.trace.tags.items()
            for offset in found
            if number % 2 == 0
        )
        for at, turn in enumerate(tagged_turns):
            own = offsets.get(turn.message, [])
            inside = (starts[bisect_left(starts, (start,)) : bisect_left(starts, (end,))] for start, end in turn.spans)
            # A message may repeat the end of the generation prompt, such as an opening <think>.
            prompt = sum(map(len, self.prompt_after(messages[turn.message - 1]["role"])))
            whole = [(turn.spans[0][0] - prompt, turn.spans[0][1]), *turn.spans[1:]]
            if not _covers(whole, own) or any(owner != turn.message for some in inside for _, owner in some):
                raise _ambiguity_error(turn.message, "it mixes it with other messages")
            # The template's generation blocks decide, unless they leave out a part of the turn or its end.
            in_blocks = _intersect(turn.spans, tagged.trace.generation)
            if _covers(in_blocks, own + [[end] for _, end in turn.spans]):
                turns[at] = turns[at]._replace(spans=_intersect(turns[at].spans, trace.generation) or turns[at].spans)
        return turns

    def prompt_after(self, role: str) -> list[str]:
        """The generation prompt after a message of `role`, split into words and tokens. It is not trained on."""
        if role not in self._prompts:
            before = {"user": [USER], "tool": [USER, CALL, RESULT], "assistant": [USER, ANSWER]}
            prompt = self._prompt(before.get(role) or [USER | {"role": role}])
            if prompt is None:
                prompt = self._added_prompt() if role == "user" else "".join(self.prompt_after("user"))
            self._prompts[role] = self._atom.findall(prompt)
        return self._prompts[role]

    @cached_property
    def inner_tokens(self) -> set[str]:
        """Tokens that can come inside a turn, such as the one after its reasoning. They must not be stop tokens."""
        probe = self._template.probe(USER, ANSWER | {"reasoning_content": "t"})
        offsets = probe.offsets(1) if probe else []
        return set(self._marker.findall(probe.trace.text, offsets[0], offsets[-1])) if probe and offsets else set()

    def _turns(self, messages: list[Message], trace: Trace, render: Callable[[int], Trace]) -> list[Turn]:
        turns, text = [], trace.without_literal_names()
        for index, (start, end) in _answer_spans(messages, trace, render).items():
            if messages[index].get("weight", 1):
                role = messages[index - 1]["role"]
                # Templates treat a lone system message apart, so its prompt may not be the one that is used here.
                roles = (role, "user") if role in ("system", "developer") else (role,)
                start = max(_after(self.prompt_after(role), text, start, end) for role in roles)
                turns.append(self._turn(messages, index, text, start, end))
        return turns

    def _turn(self, messages: list[Message], index: int, text: str, start: int, end: int) -> Turn:
        following = messages[index + 1]["role"] if index + 1 < len(messages) else None
        calls = "tool_calls" in messages[index]
        if not self._endings:
            return self._open_turn(index, text, start, end, following, calls)
        spans, ends = [], []
        if calls and following == "tool" and self._around_results:
            opening, closing = self._around_results
            first, last = text.find(opening, start, end), text.rfind(closing, start, end)
            if not 0 <= first < last:
                raise _ambiguity_error(index, "it does not write the tools' results where it usually does")
            spans, ends, start = [(start, first + len(opening))], [opening], last + len(closing)
            if not text[start:end].strip() or text[start:end].strip() in self._endings:
                return Turn(index, spans, ends)
        body = text[start:end].rstrip()
        for ending, token in self._endings.items():
            if body.endswith(ending):
                if self._marker.fullmatch(token) and token in body[: -len(ending)] and token not in self.inner_tokens:
                    raise _ambiguity_error(index, f"it writes {token}, at which the model stops, before the end")
                return Turn(index, [*spans, (start, start + len(body) - len(ending) + len(token))], [*ends, token])
        if spans:  # the text beside the calls comes after their results, and runs on into the next answer
            return Turn(index, [*spans, (start, end)], ends)
        if calls and (rest := self._rest_of_call) and body.endswith(rest[0]):
            return Turn(index, [(start, start + len(body))], self._marker.findall(rest[1])[-1:], rest[1])
        raise _ambiguity_error(index, "it writes no token to end it")

    def _open_turn(self, index: int, text: str, start: int, end: int, following: str | None, calls: bool) -> Turn:
        """Nothing closes a message, so the model stops by writing the token that opens the next."""
        tail = (calls and self._tail(USER, CALL, RESULT, ANSWER)) or self._tail(USER, ANSWER, USER, ANSWER)
        usual = tail and self._leading_marker(tail.outside, 0)
        if usual and following != "assistant":
            if written := self._leading_marker(text, end):
                return Turn(index, [(start, end + len(written))], [written.lstrip()])
            if following is None:
                return Turn(index, [(start, end)], [usual.lstrip()], usual)
        elif tail and tail.inside and not usual:  # a template of plain text, in which a line break ends a turn
            return Turn(index, [(start, end)], [])
        raise _ambiguity_error(index, "it writes no token to end it")

    def _leading_marker(self, text: str, start: int) -> str:
        found = self._spaced_marker.match(text, start)
        return found[0] if found else ""

    @cached_property
    def _answer_endings(self) -> dict[str, str]:
        endings: dict[str, str] = {}
        for tail in (self._tail(USER, ANSWER, USER, ANSWER), self._tail(USER, ANSWER)):
            if not tail or not (inside := tail.inside.strip()):
                continue
            # Other tokens may come before the end token, and the start of the next message may follow it.
            tokens = list(self._marker.finditer(inside))
            known = [token for token in tokens if token[0] in (self._eos, *endings.values())]
            last = [token for token in tokens if token.end() == len(inside)]
            if end := next(iter(known or last or tokens), None):
                endings[inside[end.start() :]] = end[0]
            else:
                endings[inside] = inside
        return dict(sorted(endings.items(), key=lambda ending: -len(ending[0])))

    @cached_property
    def _endings(self) -> dict[str, str]:
        """Maps each way in which a message's output can end to the token that it starts with, which ends the turn."""
        endings = dict(self._answer_endings)
        if not endings or ((tail := self._tail(USER, ANSWER, USER, ANSWER)) and not tail.inside.strip()):
            return {}
        answered = None if self._around_results else self._tail(USER, CALL, RESULT, ANSWER)
        for tail in (self._tail(USER, CALL), answered):
            if tail and not self._rest_of_call and not tail.inside.rstrip().endswith(tuple(endings)):
                last = self._atom.findall(tail.inside.rstrip())[-1:]
                endings |= {token: token for token in last if self._marker.fullmatch(token)}
        return endings

    @cached_property
    def _rest_of_call(self) -> tuple[str, str] | None:
        """For a template that closes a turn of two calls, but not one of a single call: its end, and what it lacks."""
        one, two = self._tail(USER, CALL), self._tail(USER, CALL | {"tool_calls": CALL["tool_calls"] * 2})
        if not one or not two or not two.inside.startswith(one.inside):
            return None
        rest = two.inside[len(one.inside) :].rstrip()
        last = self._marker.findall(one.inside)[-1:]
        return (last[0], rest) if last and rest.endswith(tuple(self._answer_endings.values())) else None

    @cached_property
    def _around_results(self) -> tuple[str, str] | None:
        """For a template that writes the results of calls inside the turn: the tokens before and after them."""
        messages = [USER, CALL, RESULT, ANSWER]
        probe, alone = self._template.probe(*messages), self._tail(USER, CALL)
        if (
            not probe
            or not alone
            or not (result := probe.offsets(2))
            or not (span := self._answer_span(messages, probe, 1))
        ):
            return None
        if result[0] >= span[1]:
            return None
        before = self._marker.findall(probe.trace.text, probe.offsets(1)[-1], result[0])
        after = self._marker.findall(probe.trace.text, result[-1], span[1])
        after = [token for token in after if token not in self._answer_endings.values()]
        # The model stops at the last token that a call shares with one whose result is not there yet.
        pending = self._marker.findall(alone.inside)
        shared = [token for token, same in zip(before, pending, strict=False) if token == same]
        return (shared[-1], after[-1]) if shared and after else None

    def _tail(self, *messages: Message) -> _Tail | None:
        probe = self._template.probe(*messages)
        if not probe or not (offsets := probe.offsets(1)) or not (span := self._answer_span(list(messages), probe, 1)):
            return None
        return _Tail(probe.trace.text[offsets[-1] : span[1]], probe.trace.text[span[1] :])

    def _prompt(self, before: list[Message]) -> str | None:
        prompt, whole = self._template.probe(*before, prompt=True), self._template.probe(*before, ANSWER)
        if not prompt or not whole or not (span := self._answer_span([*before, ANSWER], whole, len(before))):
            return None
        if not (ours := prompt.offsets(len(before) - 1)) or not (theirs := whole.offsets(len(before) - 1)):
            return None
        rest, shared = prompt.trace.text[ours[-1] :], whole.trace.text[theirs[-1] : span[0]]
        return rest[len(shared) :] if rest.startswith(shared) else None

    def _added_prompt(self) -> str:
        without, prompt = (self._template.render([USER], prompt=on).text for on in (False, True))
        return prompt.removeprefix(os.path.commonprefix([without, prompt]))  # noqa: RUF071 (they are no paths)

    def _answer_span(self, messages: list[Message], probe: Tagged, index: int) -> Span | None:
        try:
            return _answer_spans(messages, probe.trace, lambda n: self._template.render(messages[:n]))[index]
        except ValueError:
            return None


def _answer_spans(messages: list[Message], trace: Trace, render: Callable[[int], Trace]) -> dict[int, Span]:
    """The output for each of the assistant's messages. `render(n)` renders the first n messages."""
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for spans in (trace.answers, trace.generation):
        if len(spans) == len(indices) and any(start < end for start, end in spans):
            return dict(zip(indices, spans, strict=True))
    if len(messages) > MAX_UNTRACED_MESSAGES:
        raise ValueError(
            f"the chat has {len(messages)} messages, past the limit of {MAX_UNTRACED_MESSAGES} for a template "
            "that has neither a loop over them nor {% generation %} blocks"
        )
    spans_by_message = {}
    for index in indices:
        before, through = render(index).text, render(index + 1).text
        if not (through.startswith(before) and trace.text.startswith(through)):
            raise _ambiguity_error(index, "its output for the messages so far changes with those that follow")
        spans_by_message[index] = len(before), len(through)
    return spans_by_message


def _after(atoms: list[str], text: str, start: int, end: int) -> int:
    """The offset after those leading `atoms` that the text repeats from `start`."""
    for atom in atoms:
        if not text.startswith(atom, start, end):
            break
        start += len(atom)
    return start


def _intersect(spans: list[Span], others: list[Span]) -> list[Span]:
    """The intersection of two sorted lists of spans."""
    parts = []
    for start, end in spans:
        touching = others[bisect_right(others, start, key=lambda span: span[1]) : bisect_left(others, (end,))]
        parts += [(max(start, first), min(end, last)) for first, last in touching]
    return parts


def _covers(spans: list[Span], offsets: list[list[int]]) -> bool:
    """Whether every list of offsets has one that lies in a span."""
    return all(any(start <= offset <= end for offset in some for start, end in spans) for some in offsets)


def _ambiguity_error(index: int, why: str) -> ValueError:
    return ValueError(f"cannot tell what the model writes for message {index + 1} under this chat template: {why}")
