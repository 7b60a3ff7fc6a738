"""What the output says of a prompt: its own fields with the answer's, or a line of OpenAI's batch output."""

import functools
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ep_moe.cli.generate.prompts import Prompt
from ep_moe.engine import Completion
from ep_moe.hf.chat.messages import read_chat
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.protocol.fields import CHAT_URL
from ep_moe.protocol.parsing import Template, check_template, own_template, parsed_choice
from ep_moe.protocol.responses import Responses, error_body

Answer = dict[str, Any]  # what a line adds to its prompt's fields, or all of a batch line

_SAMPLE_FIELDS = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs")
_PROMPT_FIELDS = ("prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs")
_ANSWER_FIELDS = (*_SAMPLE_FIELDS, *_PROMPT_FIELDS, "samples", "error")


class Answers:
    """Makes the answers of a job that began at `started`."""

    def __init__(
        self, prompts: list[Prompt], model: str, vocabulary: Vocabulary, started: datetime, as_json: bool
    ) -> None:
        self.prompts, self._vocabulary, self._as_json = prompts, vocabulary, as_json
        self._responses, self._created = Responses(vocabulary.tokenizer, model), int(started.timestamp())

    def of(self, index: int, samples: Sequence[Completion] = ()) -> Answer:
        """A prompt that has an error has no samples."""
        prompt, name = self.prompts[index], f"{self._created:x}-{index}"
        error = prompt.error or next((f"{prompt.place}: {done.error}" for done in samples if done.error), None)
        if not (prompt.is_batch_line and self._as_json):
            return _answer(samples) if error is None else {"finish_reason": "error", "error": error}
        body = self._body(prompt, samples, name) if error is None else error_body(error)
        return {
            "id": f"batch_req_{name}",
            "custom_id": prompt.record.get("custom_id"),
            "response": {"status_code": 200 if error is None else 400, "request_id": f"req_{name}", "body": body},
            "error": error and {"code": "invalid_request", "message": error},
        }

    def _body(self, prompt: Prompt, samples: Sequence[Completion], name: str) -> dict[str, Any]:
        url, fields = prompt.record["url"], prompt.fields
        body = self._responses.body(url, fields, samples, name, self._created)
        if url == CHAT_URL and prompt.params.json_schema is None and self._template is not None:
            tools = read_chat(fields["messages"], fields.get("tools")).tools
            for choice, done in zip(body["choices"], samples, strict=True):
                choice |= parsed_choice(self._template, done, prompt.params, tools)
        return body

    @functools.cached_property
    def _template(self) -> Template | None:
        """Without one that suits a message, the whole answer is its content."""
        try:
            check_template(spec := own_template(self._vocabulary))
        except ValueError:
            return None
        return Template(spec, self._vocabulary)


def json_line(prompt: Prompt, answer: Answer) -> str:
    return json.dumps(answer if "response" in answer else prompt.record | answer) + "\n"


def text_entry(prompt: Prompt, answer: Answer) -> str:
    if error := error_of(answer):
        return f"error: {error}\n\n"
    return "".join(f"> {prompt.last_text}\n{sample['text']}\n\n" for sample in answer.get("samples", [answer]))


def answer_in(line: dict[str, Any], prompt: Prompt) -> Answer | None:
    """What `json_line` must have been given, or None if the line holds no answer to the prompt."""
    if prompt.is_batch_line and "response" in line:
        return line if line["custom_id"] == prompt.record.get("custom_id") else None
    answer = {name: line[name] for name in line if name in _ANSWER_FIELDS}
    return answer if "finish_reason" in answer or "samples" in answer else None


def error_of(answer: Answer) -> str | None:
    if "response" in answer:
        return answer["error"] and answer["error"]["message"]
    return answer.get("error") if answer.get("finish_reason") == "error" else None


def _answer(samples: Sequence[Completion]) -> Answer:
    each = [_filled(done, _SAMPLE_FIELDS) for done in samples]
    scores = {} if samples[0].prompt_logprobs is None else _filled(samples[0], _PROMPT_FIELDS)
    return (each[0] if len(each) == 1 else {"samples": each}) | scores


def _filled(done: Completion, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(done, name)) is not None}
