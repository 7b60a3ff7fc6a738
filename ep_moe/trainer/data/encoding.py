"""Turns a record into token ids and their loss mask: a token that is not a target is stored as `~id`."""

import re
from bisect import bisect_right
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from ep_moe.hf.chat.messages import END_THINK, THINK, Chat, extract_reasoning
from ep_moe.hf.chat.template import REASONING, TOOLS, ChatEncoder, Part, dropped_error
from ep_moe.hf.chat.tokenizing import MAX_UNSPLIT, any_of
from ep_moe.hf.chat.tracing import Trace
from ep_moe.hf.chat.turns import Span, TurnFinder
from ep_moe.hf.integrity import tokenizer_digest
from ep_moe.trainer.data.records import Completion, read_record


class Example(NamedTuple):
    tokens: np.ndarray
    has_prompt: bool = False  # if so, it is truncated and not split, since a later chunk would lack the prompt
    stop_token_ids: frozenset[int] = frozenset()
    left_out: frozenset[str] = frozenset()  # what the template does not write, by design
    form: str = ""  # of its record


class _Insert(NamedTuple):
    """Text that the model writes or reads, but that the template does not render."""

    offset: int
    text: str
    is_target: bool
    from_user: bool = False


class _Clock:
    """Stands in for a datetime, and notes what a template asks of it."""

    def __init__(self, now: datetime) -> None:
        self.now = now
        self.asked: dict[str, str] = {}

    def strftime(self, pattern: str) -> str:
        return self.asked.setdefault(pattern, self.now.strftime(pattern))


class Encoder:
    def __init__(self, tokenizer: Any, started: datetime) -> None:
        """Some templates hold the date, which must not change when a run resumes on another day than `started`."""
        self.clock = _Clock(started)
        self._tokenizer, self._chats = tokenizer, ChatEncoder(tokenizer, cast(datetime, self.clock))
        self._offsets = self._chats.offset_tokenizer
        # A template may also use tags that its tokenizer spells out, as when it comes from another model.
        marker = re.compile(any_of(name for name in self._offsets.added if name.strip()) + r"|<[^<>\s]{1,40}>")
        self._turns = lru_cache(maxsize=64)(lambda template: TurnFinder(template, marker, tokenizer.eos_token))

    @cached_property
    def identity(self) -> list[Any]:
        """All of the tokenizer that decides the tokens."""
        tokenizer = self._tokenizer
        special = [sorted(tokenizer.all_special_tokens), tokenizer.eos_token_id, self._offsets.around]
        return [type(tokenizer).__name__, tokenizer_digest(tokenizer), *special]

    def encode(self, record: Any) -> Example:
        """Raises ValueError, to which the caller adds the record's location."""
        form, content = read_record(record)
        if isinstance(content, Chat):
            if form != "messages" and not self._tokenizer.chat_template:
                raise ValueError(f"the tokenizer has no chat template, which {form} records need: give --tokenizer one")
            example = self._chat(content)
        elif isinstance(content, np.ndarray):
            is_target = content[1:] >= 0
            example = Example(content, has_prompt=not is_target.any() or bool((is_target[1:] > is_target[:-1]).any()))
        else:
            example = self._completion(content) if isinstance(content, Completion) else self._text(content)
        return example._replace(form=form)

    def _text(self, text: str) -> Example:
        if len(text) <= MAX_UNSPLIT:
            ids = self._tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"] if text else []
            return Example(self._with_eos(ids))
        before, after = self._offsets.around
        return Example(self._with_eos(before, self._offsets.plain(text)[:, 0], after))

    def _completion(self, pair: Completion) -> Example:
        """Prompt and completion are tokenized as one text, as the model would have read them."""
        before, after = self._offsets.around
        tokens = self._offsets.plain(pair.prompt + pair.completion)
        ids = self._with_eos(before, tokens[:, 0], after)
        context = len(before) + np.count_nonzero(tokens[:, 2] <= len(pair.prompt))
        ids[:context] = ~ids[:context]
        return Example(ids, True, frozenset({self._tokenizer.eos_token_id} - {None}))

    def _with_eos(self, *parts: Any) -> np.ndarray:
        ids = np.concatenate([np.asarray(part, dtype=np.int32) for part in parts])
        end = self._tokenizer.eos_token_id
        return np.append(ids, np.int32(end)) if len(ids) and end not in (None, ids[-1]) else ids

    def _chat(self, chat: Chat) -> Example:
        template, messages = self._chats.template(chat), chat.messages
        if template.writes_reasoning:  # not all such templates also look for it in the content
            messages = [extract_reasoning(message) for message in messages]
        finder = self._turns(template)
        tagged = template.tagged(messages, chat.tools)
        missing = template.left_out(messages, tagged)
        # A template that writes calls but has no place for their tools leaves those to the system message.
        if Part(-1, TOOLS) in missing and (template.reads_tools or not template.writes_calls):
            raise dropped_error(Part(-1, TOOLS), messages)
        reasoning = ""
        if (last := Part(len(messages) - 1, REASONING)) in missing and messages[-1].get("weight", 1):
            if not template.reasons_inline:
                raise dropped_error(last, messages)
            missing.remove(last)
            answer = dict(extract_reasoning(messages[-1]))
            reasoning = answer.pop("reasoning_content").strip()
            messages = [*messages[:-1], answer]
            tagged = template.tagged(messages, chat.tools)

        trace = template.render(messages, chat.tools)
        turns = finder.find(messages, chat.tools, trace, tagged)
        inserts = [_Insert(turn.spans[-1][1], turn.appended, True) for turn in turns if turn.appended]
        if reasoning:
            prompt = "".join(finder.prompt_after(messages[-2]["role"]))
            inserts += _reasoning_at(trace.text, turns[-1].spans[0][0], prompt, reasoning)
        ends = {token for turn in turns for token in turn.ends} - finder.inner_tokens
        return Example(
            self._masked(trace, [span for turn in turns for span in turn.spans], inserts),
            has_prompt=True,
            stop_token_ids=frozenset(self._offsets.added[token] for token in ends & self._offsets.added.keys()),
            left_out=frozenset(TOOLS if part.name == TOOLS else "the reasoning of earlier turns" for part in missing),
        )

    def _masked(self, trace: Trace, spans: list[Span], inserts: list[_Insert]) -> np.ndarray:
        """Apply the inserts, and tokenize. A token is a target if any of its characters is."""
        is_target = np.zeros(len(trace.text), dtype=bool)
        for start, end in spans:
            is_target[start:end] = True
        inserts = sorted(inserts, key=lambda insert: insert.offset)
        offsets = [insert.offset for insert in inserts]
        shifts = [0, *accumulate(len(insert.text) for insert in inserts)]
        literal = {offset + shifts[bisect_right(offsets, offset)] for offset in trace.literal}
        texts, masks, start = [], [], 0
        for insert, shift in zip(inserts, shifts, strict=False):
            texts += [trace.text[start : insert.offset], insert.text]
            masks += [is_target[start : insert.offset], np.full(len(insert.text), insert.is_target)]
            start = insert.offset
            if insert.from_user:
                literal |= {start + shift + name.start() for name in self._offsets.special.finditer(insert.text)}
        ids, starts, ends = self._offsets.mixed("".join([*texts, trace.text[start:]]), literal).T
        counts = np.cumsum(np.concatenate([[False], *masks, is_target[start:]]), dtype=np.int32)
        # Some tokenizers give a token of spaces no length.
        return np.where(counts[ends] > counts[np.minimum(starts, np.maximum(ends - 1, 0))], ids, ~ids)


def _reasoning_at(text: str, start: int, prompt: str, reasoning: str) -> list[_Insert]:
    """Inserts that restore, at `start`, the `<think>` block that the template dropped from the last answer."""
    written = next(size for size in range(len(prompt), -1, -1) if text.endswith(prompt[:size], 0, start))
    opened = prompt.rstrip().endswith(THINK)
    space = prompt.rpartition(THINK)[2] if opened else "\n"
    return [
        _Insert(start, prompt[written:], False),
        _Insert(start, "" if opened else THINK + space, True),
        _Insert(start, reasoning, True, from_user=True),
        _Insert(start, space if text.startswith(END_THINK, start) else space + END_THINK + 2 * space, True),
    ]
