"""Runs a chat template, and records which part of its output comes from which message.

Recording calls are added to the template's syntax tree, at each iteration of an outermost loop and around
`{% generation %}` blocks. The messages' own text is tracked by sentinels: runs of digits, which survive any quoting
or trimming, and which are removed from the output.
"""

import re
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from ep_moe.hf.compat import GENERATION_CALL, template_environment

# Random, so that no message holds it. Its first digit comes only once, so digits beside it cannot shift a match.
_KEY = "9" + "".join(secrets.choice("012345678") for _ in range(24))
_SENTINEL = re.compile(_KEY + r"(0|1|2\d{8})")
LITERAL = _KEY + "0"  # after the first character of a special token's name that is to stay text
BREAK = _KEY + "1"  # inside a word that the template is not to recognize
_RECORD = "_ep_moe_record"


def tag(number: int) -> str:
    """A sentinel whose offsets in the output are reported in `Trace.tags`."""
    return f"{_KEY}2{number:08}"


@dataclass
class Trace:
    text: str = ""
    literal: set[int] = field(default_factory=set)  # offsets of the special tokens' names that stay text
    tags: dict[int, list[int]] = field(default_factory=dict)  # each tag's offsets
    generation: list[tuple[int, int]] = field(default_factory=list)  # spans of {% generation %} blocks
    answers: list[tuple[int, int]] = field(default_factory=list)  # spans of the loop's assistant iterations

    def without_literal_names(self) -> str:
        """The text with the first character of each literal name replaced, so that no search takes it for a token."""
        bounds = [-1, *sorted(self.literal), len(self.text)]
        return "\ufffd".join(self.text[start + 1 : end] for start, end in pairwise(bounds))


class TracedTemplate:
    def __init__(self, source: str) -> None:
        environment = template_environment()
        tree = environment.parse(source)
        self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        self._template = environment.from_string(_AddRecords().visit(tree).set_environment(environment))

    def __call__(self, context: dict[str, Any]) -> Trace:
        trace, chunks, size = Trace(), [], 0
        events: dict[int | str, list[tuple[int, Any]]] = defaultdict(list)

        def record(source: int | str, item: Any = None) -> None:
            events[source].append((size, item))

        for chunk in self._template.generate(context | {_RECORD: record}):
            for at, piece in enumerate(_SENTINEL.split(chunk)):
                if at % 2 == 0:
                    chunks.append(piece)
                    size += len(piece)
                elif piece == "0":
                    trace.literal.add(size - 1)
                elif piece != "1":
                    trace.tags.setdefault(int(piece[1:]), []).append(size)
        trace.text = "".join(chunks)
        if _KEY[:12] in trace.text:
            raise ValueError("it takes the text of a message apart")
        generation = zip(events.pop("open", ()), events.pop("close", ()), strict=False)
        trace.generation = [(start, end) for (start, _), (end, _) in generation if start < end]
        loops = [_answers(iterations, context["messages"]) for iterations in events.values()]
        trace.answers = max(loops, key=lambda spans: sum(end - start for start, end in spans), default=[])
        return trace


def _answers(iterations: list[tuple[int, Any]], messages: list[dict[str, Any]]) -> list[tuple[int, int]]:
    spans = []
    for (start, item), (end, _) in pairwise(iterations):
        message = messages[item] if isinstance(item, int) and 0 <= item < len(messages) else item
        if isinstance(message, dict) and message.get("role") == "assistant":
            spans.append((start, end))
    return spans


class _AddRecords(NodeTransformer):
    """Skips macros and `set` and `filter` blocks: their output is buffered, so its offset is not known yet."""

    def __init__(self) -> None:
        self._loops, self._in_loop = 0, False

    def _skip(self, node: nodes.Node) -> nodes.Node:
        return node

    visit_Macro = visit_AssignBlock = visit_FilterBlock = _skip

    def visit_For(self, node: nodes.For) -> Any:
        if node.recursive:
            return node
        if self._in_loop or not isinstance(node.target, nodes.Name):
            return self.generic_visit(node)
        self._loops, self._in_loop = self._loops + 1, True
        self.generic_visit(node)
        self._in_loop = False
        node.body.insert(0, _record(self._loops, nodes.Name(node.target.name, "load")))
        return [node, _record(self._loops)]

    def visit_CallBlock(self, node: nodes.CallBlock) -> Any:
        if getattr(node.call.node, "name", None) != GENERATION_CALL:
            return node
        self.generic_visit(node)
        return nodes.Scope([_record("open"), *node.body, _record("close")], lineno=node.lineno)


def _record(source: int | str, *items: nodes.Expr) -> nodes.Node:
    call = nodes.Call(nodes.Name(_RECORD, "load"), [nodes.Const(source), *items], [], None, None)
    return nodes.ExprStmt(call).set_lineno(1)
