"""From a record to token ids. A token that is context only, and not to be predicted, is stored as `~id`."""

import re
from bisect import bisect_right
from datetime import datetime
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ep_moe.hf.chat.messages import Chat, Message
from ep_moe.hf.chat.template import (
    END_THINK,
    REASONING,
    THINK,
    TOOLS,
    USER,
    ChatEncoder,
    ChatTemplate,
    Part,
    leaves_out,
    split_reasoning,
)
from ep_moe.hf.chat.tokenizing import LONGEST_WHOLE, any_of
from ep_moe.hf.chat.tracing import Trace
from ep_moe.hf.chat.turns import Span, Turns
from ep_moe.trainer.data.documents import Completion, read_record


class Example(NamedTuple):
    tokens: np.ndarray
    has_prompt: bool = False  # so that a later piece of it cannot stand alone
    stop_token_ids: frozenset[int] = frozenset()
    left_out: frozenset[str] = frozenset()  # what the template does not write, by design


class _Insert(NamedTuple):
    place: int
    text: str
    learnt: bool
    from_user: bool = False


class Encoder:
    def __init__(self, tokenizer: Any, started: datetime) -> None:
        """Some templates hold the date, which must not change when a run resumes on another day than `started`."""
        self._tokenizer, self._chats = tokenizer, ChatEncoder(tokenizer, started)
        self._tokenizing = self._chats.tokenizing
        # A template may also use tags that its tokenizer spells out, as when it comes from another model.
        marker = re.compile(any_of(name for name in self._tokenizing.added if name.strip()) + r"|<[^<>\s]{1,40}>")
        self._turns = lru_cache(maxsize=64)(lambda template: Turns(template, marker, tokenizer.eos_token))

    def __call__(self, record: Any) -> list[int]:
        return self.example(record).tokens.tolist()

    def example(self, record: Any) -> Example:
        """Raises ValueError, without the record's place."""
        content = read_record(record)
        if isinstance(content, Chat):
            return self._chat(content)
        return self._completion(content) if isinstance(content, Completion) else self._text(content)

    def _text(self, text: str) -> Example:
        if len(text) <= LONGEST_WHOLE:
            ids = self._tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"] if text else []
            return Example(self._ended(ids))
        before, after = self._tokenizing.around
        return Example(self._ended(before, self._tokenizing.plain(text)[:, 0], after))

    def _completion(self, pair: Completion) -> Example:
        """They are tokenized as one text, as the model would have read them."""
        before, after = self._tokenizing.around
        tokens = self._tokenizing.plain(pair.prompt + pair.completion)
        ids = self._ended(before, tokens[:, 0], after)
        context = len(before) + np.count_nonzero(tokens[:, 2] <= len(pair.prompt))
        ids[:context] = ~ids[:context]
        return Example(ids, True, frozenset({self._tokenizer.eos_token_id} - {None}))

    def _ended(self, *pieces: Any) -> np.ndarray:
        ids = np.concatenate([np.asarray(piece, dtype=np.int32) for piece in pieces])
        end = self._tokenizer.eos_token_id
        return np.append(ids, np.int32(end)) if len(ids) and end not in (None, ids[-1]) else ids

    def _chat(self, chat: Chat) -> Example:
        template, messages = self._chats.template(chat), chat.messages
        if template.writes_reasoning:  # not all of those look for it in the content
            messages = [_with_reasoning_in_its_field(message) for message in messages]
        finder = self._turns(template)
        tagged = template.tagged(messages, chat.tools)
        missing = template.left_out(messages, tagged)
        # A template that writes calls but has no place for their tools leaves those to the system message.
        if Part(-1, TOOLS) in missing and (template.reads_tools or not template.writes_calls):
            raise leaves_out(Part(-1, TOOLS), messages)
        reasoning = ""
        if (last := Part(len(messages) - 1, REASONING)) in missing and messages[-1].get("weight", 1):
            if not _reasons_inline(template):
                raise leaves_out(last, messages)
            missing.remove(last)
            answer = dict(_with_reasoning_in_its_field(messages[-1]))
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
            stop_token_ids=frozenset(self._tokenizing.added[token] for token in ends & self._tokenizing.added.keys()),
            left_out=frozenset(TOOLS if part.name == TOOLS else "the reasoning of earlier turns" for part in missing),
        )

    def _masked(self, trace: Trace, spans: list[Span], inserts: list[_Insert]) -> np.ndarray:
        """A token is learnt if any of its text is."""
        learnt = np.zeros(len(trace.text), dtype=bool)
        for start, end in spans:
            learnt[start:end] = True
        inserts = sorted(inserts, key=lambda insert: insert.place)
        places = [insert.place for insert in inserts]
        shifts = [0, *accumulate(len(insert.text) for insert in inserts)]
        literal = {place + shifts[bisect_right(places, place)] for place in trace.literal}
        texts, masks, start = [], [], 0
        for insert, shift in zip(inserts, shifts, strict=False):
            texts += [trace.text[start : insert.place], insert.text]
            masks += [learnt[start : insert.place], np.full(len(insert.text), insert.learnt)]
            start = insert.place
            if insert.from_user:
                literal |= {start + shift + name.start() for name in self._tokenizing.special.finditer(insert.text)}
        ids, starts, ends = self._tokenizing.mixed("".join([*texts, trace.text[start:]]), literal).T
        counts = np.cumsum(np.concatenate([[False], *masks, learnt[start:]]), dtype=np.int32)
        # Some tokenizers give a token of spaces no length.
        return np.where(counts[ends] > counts[np.minimum(starts, np.maximum(ends - 1, 0))], ids, ~ids)


@lru_cache(maxsize=64)
def _reasons_inline(template: ChatTemplate) -> bool:
    """Whether the model writes `<think>` blocks, although its template, made for prompts alone, writes none."""
    prompt = template.probe(USER, prompt=True)
    opening = prompt.trace.text[prompt.places(0)[-1] :] if prompt else END_THINK
    if END_THINK in opening:
        return False
    inline = template.probe(USER, {"role": "assistant", "content": f"{THINK}t{END_THINK}a"})
    return opening.rstrip().endswith(THINK) or bool(inline and inline.missing() == [Part(1, REASONING)])


def _with_reasoning_in_its_field(message: Message) -> Message:
    _, inline, closing, content = split_reasoning(message)
    if not closing:
        return message
    moved = message | {"content": content.lstrip("\n")}
    if inline.strip():
        if message.get("reasoning_content", "").strip() not in ("", inline.strip()):
            raise ValueError("a message has one reasoning in its content and another in a field: keep one")
        moved["reasoning_content"] = inline.strip("\n")
    return moved


def _reasoning_at(text: str, start: int, prompt: str, reasoning: str) -> list[_Insert]:
    """The block that the model wrote at `start`, before the answer that the template keeps."""
    written = next(size for size in range(len(prompt), -1, -1) if text.endswith(prompt[:size], 0, start))
    opened = prompt.rstrip().endswith(THINK)
    space = prompt.rpartition(THINK)[2] if opened else "\n"
    return [
        _Insert(start, prompt[written:], False),
        _Insert(start, "" if opened else THINK + space, True),
        _Insert(start, reasoning, True, from_user=True),
        _Insert(start, space if text.startswith(END_THINK, start) else space + END_THINK + 2 * space, True),
    ]
