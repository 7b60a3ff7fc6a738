"""From the ranks' outputs to OpenAI's bodies. A whole answer is a stream of one chunk, so the two always agree."""

import json
import time
import uuid
from typing import Any

from ep_moe.protocol.parsing import MessageParser, Piece, Template, whole_message
from ep_moe.protocol.responses import Responses, Scored, prompt_tokens, usage
from ep_moe.server.messages import Output
from ep_moe.server.requests import Request

Outputs = dict[int, list[Output]]  # by choice


class Answer:
    def __init__(self, request: Request, model_name: str, responses: Responses, template: Template | None) -> None:
        self._request, self._responses = request, responses
        self._params = request.prompts[0][1]  # the prompts' own differ in max_tokens alone
        # A schema holds from the first token, so all of that answer is content, whatever the prompt has opened.
        self._template = template if self._params.json_schema is None else None
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if request.is_chat else ("cmpl", "text_completion")
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        self._head |= {"model": model_name}
        self._begun: set[int] = set()
        self._parsers: dict[int, MessageParser] = {}
        self._offsets: dict[int, int] = {}
        self._new_tokens = 0

    def reads_a_prompt(self, outputs: Outputs) -> bool:
        """Whether their chunks take time in proportion to a prompt's length."""
        needs_prompt = self._template is not None if self._request.is_chat else self._request.echoed is not None
        return needs_prompt and not self._begun.issuperset(outputs)

    def body(self, outputs: Outputs) -> bytes:
        choices = [self._choice(index, outputs[index]) for index in sorted(outputs)]
        for choice in choices if self._request.is_chat else ():
            choice["message"] = whole_message(choice.pop("delta"))
        return encoded(self._head | {"choices": choices, "usage": self._usage()})

    def chunks(self, outputs: Outputs) -> bytes:
        choices = [self._choice(index, own) for index, own in outputs.items()]
        rest = {"usage": None} if self._request.include_usage else {}
        return b"".join(event(self._head | {"choices": [choice]} | rest) for choice in choices if _says_more(choice))

    def last_chunks(self) -> bytes:
        total = event(self._head | {"choices": [], "usage": self._usage()}) if self._request.include_usage else b""
        return total + b"data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        return usage(sum(len(ids) for ids, _ in self._request.prompts), self._new_tokens)

    def _choice(self, index: int, outputs: list[Output]) -> dict[str, Any]:
        tokens = [
            Scored(each.token_id, each.logprob, each.top_logprobs) for each in outputs if each.token_id is not None
        ]
        self._new_tokens += len(tokens)
        own = (self._chat if self._request.is_chat else self._text)(index, outputs, tokens)
        self._begun.add(index)
        return {"index": index, "finish_reason": outputs[-1].finish_reason} | own

    def _chat(self, index: int, outputs: list[Output], tokens: list[Scored]) -> dict[str, Any]:
        delta: dict[str, Any] = {} if index in self._begun else {"role": "assistant", "content": ""}
        own = {"delta": delta, "logprobs": self._responses.chat_logprobs(tokens) if self._params.logprobs else None}
        if self._template is None:
            delta |= {"content": text} if (text := "".join(output.text for output in outputs)) else {}
            return own
        if index not in self._begun:
            request = self._request
            self._parsers[index] = MessageParser(self._template, *request.prompts[0], request.tools, request.most_calls)
        delta |= self._parsers[index].add(Piece(each.token_id, each.text, each.finish_reason) for each in outputs)
        has_called = outputs[-1].finish_reason == "stop" and self._parsers[index].calls
        return own | ({"finish_reason": "tool_calls"} if has_called else {})

    def _text(self, index: int, outputs: list[Output], tokens: list[Scored]) -> dict[str, Any]:
        text, logprobs, prompt = "".join(output.text for output in outputs), None, index // self._params.n
        if self._request.echoed is not None and index not in self._begun:
            echoed, ids = self._responses.prompt_text(self._request.echoed[prompt]), self._request.prompts[prompt][0]
            text = echoed + text
            if self._params.logprobs:
                tokens = prompt_tokens(ids, outputs[0]) + tokens
                self._offsets[index] = self._responses.echo_offset(echoed, ids)
        if self._params.logprobs:
            offset = self._offsets.get(index, 0)
            logprobs = self._responses.text_logprobs(tokens, offset)
            self._offsets[index] = offset + sum(self._responses.characters(token.token_id) for token in tokens)
        return {"text": text, "logprobs": logprobs}


def encoded(body: dict[str, Any]) -> bytes:
    """In ASCII, since some clients also break the lines of a stream at Unicode's separators."""
    return json.dumps(body, allow_nan=False, separators=(",", ":")).encode()


def event(body: dict[str, Any]) -> bytes:
    return b"data: " + encoded(body) + b"\n\n"


def _says_more(choice: dict[str, Any]) -> bool:
    return any(value for name, value in choice.items() if name != "index")
