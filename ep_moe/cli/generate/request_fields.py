"""What the fields of a JSONL line ask for, under the names of OpenAI's API, vLLM's and transformers'.

Each is applied, or asks for nothing that would change the answer, or is refused.
"""

import json
from typing import Any

_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "ignore_eos", "logprobs")
PROMPT_FIELDS = ("prompt", "messages", "tools", "chat_template_kwargs")
TEMPLATE_FIELDS = ("documents", "reasoning_effort", "enable_thinking")  # servers hand them to the chat template
COLUMNS_HINT = "If the file's columns are only data, add --columns-are-data"
_CHAT_FORM = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
_CHECKED = ("do_sample", "tool_choice", "parallel_tool_calls")  # against the line's other fields

# Fields that we cannot apply, each with the values that ask for nothing. So do null, "", [] and {}.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences"), (1,)),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "no_repeat_ngram_size", "top_logprobs"), (0,)),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "routed_experts_prompt_start"), (0,)),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "include_reasoning"), (True,)),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "function_call": ("none", "auto"),
    "thinking_token_budget": (-1,),
    **dict.fromkeys(
        (
            *("stop", "stop_strings", "stop_sequences", "repetition_detection", "suffix", "functions", "audio"),
            *("logit_bias", "allowed_token_ids", "bad_words", "bad_words_ids", "logits_processors"),
            *("structured_outputs", "structural_tag", "json_schema"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            *("prompt_logprobs", "logprob_token_ids", "truncate_prompt_tokens", "prompt_embeds", "chat_template"),
            *("web_search_options", "moderation", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"),
            *("extra_body", "sampling_params", "generation_config", "generation_kwargs"),
        ),
        (),
    ),
}
# They label a request, say how a server should handle it, or only qualify a field that is refused.
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "request_id", "session_id", "safety_identifier", "store", "service_tier"),
    *("priority", "prediction", "stream", "stream_options", "stream_interval", "return_token_ids", "cache_salt"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("truncation_side", "media_io_kwargs", "mm_processor_kwargs", "return_mm_kwargs"),
)
_SETTINGS = {*_LENGTHS, *_SAMPLING, *TEMPLATE_FIELDS, *_CHAT_FORM, *_CHECKED, *_NEUTRAL}
_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}


def is_batch_line(record: dict[str, Any]) -> bool:
    return isinstance(record.get("body"), dict) and record.get("prompt") is None and record.get("messages") is None


def fields_of(record: dict[str, Any], columns_are_data: bool) -> dict[str, Any]:
    """The fields that ask for something. In a line of OpenAI's batch format they are those of its body."""
    names = {*PROMPT_FIELDS, *(() if columns_are_data else _SETTINGS)}
    fields = {name: value for name, value in record.items() if name in names and value is not None}
    if not is_batch_line(record):
        return fields
    body, url = record["body"], record.get("url")
    if url not in list(_URLS) or body.get(_URLS[url]) is None:
        expected = " or ".join(f'{path} with "{name}"' for path, name in _URLS.items())
        raise ValueError(f'"url" is {_as_json(url)}, expected {expected} in the body')
    if fields:
        raise ValueError(f'"{next(iter(fields))}" is outside the body')
    fields = {name: value for name, value in body.items() if name not in _WITHOUT_EFFECT and value is not None}
    if unknown := [name for name in fields if name not in _SETTINGS and name not in PROMPT_FIELDS]:
        raise ValueError(f'the body has "{unknown[0]}", which is no setting that ep-moe knows')
    return fields


def sampling_of(fields: dict[str, Any], temperature: float) -> dict[str, Any]:
    """As keywords of `SamplingParams`, which checks their values. `temperature` is the command's."""
    for name, value in fields.items():
        if name in _NEUTRAL and value not in (*_NEUTRAL[name], "", [], {}):
            raise _unsupported(fields, name)
    documents = fields.get("documents") or []
    if not (isinstance(documents, list) and all(isinstance(document, dict) for document in documents)):
        raise ValueError(f'"documents" is {_as_json(documents)}, expected a list of objects for the chat template')
    own = {name: fields[name] for name in _SAMPLING if name in fields}
    for name in (lengths := [name for name in _LENGTHS if name in fields]):
        if type(length := _as_integer(fields[name])) is not int or length < 1:
            raise ValueError(f'"{name}" is {_as_json(length)}, expected an integer of at least 1')
        if own.setdefault("max_tokens", length) != length:
            raise ValueError(f'"{lengths[0]}" and "{name}" differ, but both set the longest answer')
    own |= {name: _as_integer(own[name]) for name in ("top_k", "seed") if name in own}
    if own.get("top_k") == -1:  # vLLM's way to keep all
        own["top_k"] = 0
    if type(own.get("temperature")) in (int, float) and not 0 <= own["temperature"] <= 2:
        raise ValueError(f'"temperature" is {own["temperature"]}, outside 0 to 2')
    if type(own.get("logprobs")) is int:  # the completions API counts the alternatives to list beside each token
        if own["logprobs"]:
            raise _unsupported(fields, "logprobs")
        own["logprobs"] = True
    temperature = own.get("temperature", temperature)
    if fields.get("do_sample", bool(temperature)) != bool(temperature):
        raise ValueError(f'"do_sample" is {_as_json(fields["do_sample"])}, but the temperature is {temperature}')
    if fields.get("tool_choice", "auto") not in (["auto"] if fields.get("tools") else ["auto", "none"]):
        raise _unsupported(fields, "tool_choice")
    if fields.get("tools") and fields.get("parallel_tool_calls", True) is not True:
        raise _unsupported(fields, "parallel_tool_calls")
    return own


def _as_integer(value: Any) -> Any:
    """pandas writes a column of integers that has gaps as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unsupported(fields: dict[str, Any], name: str) -> ValueError:
    return ValueError(f'"{name}" is {_as_json(fields[name])}, which ep-moe cannot apply')


def _as_json(value: Any) -> str:
    return f"{json.dumps(value):.40}"
