"""What a model must learn from a chat under each of trl's templates, from a grammar written out for each family.

The template runs in plain Jinja, with a word in place of each token's name, and the turns are parsed from the text.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens)

import functools
import importlib.util
import json
import re
from fnmatch import fnmatch
from pathlib import Path

import jinja2
import pytest

from tests.tiny_models import byte_tokenizer

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else Path("no trl")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

_CHATML, _CHATML_END = r"<\|im_start\|>assistant\n", r"<\|im_end\|>|<end>"
_DEEPSEEK = "<｜Assistant｜>|<｜tool▁outputs▁end｜>"
_DEEPSEEK_END = r"<｜end▁of▁sentence｜>|<｜tool▁call▁end｜>(?=<｜tool▁output|\Z)"
_GLM_END = r"<\|(?:user|observation|system)\|>|\Z"
_GEMMA4 = r"<\|turn>model\n"
_GEMMA4_END = r"<turn\|>|<\|tool_response>"
# The first match counts: the templates' names, what precedes a turn, and what ends it.
_GRAMMARS = [
    ("cohere2*", r"<\|START_RESPONSE\|>", r"<\|END_OF_TURN_TOKEN\|>"),
    ("cohere*", r"<\|CHATBOT_TOKEN\|>", r"<\|END_OF_TURN_TOKEN\|>"),
    ("deepseekv4*", "<｜Assistant｜></?think>", _DEEPSEEK_END),
    ("deepseekv3_v[56]*", "<｜Assistant｜></think>|<｜tool▁output▁end｜>(?!<｜tool▁output)", _DEEPSEEK_END),
    (
        "deepseekv3 deepseekv3_training deepseek_r1_distill deepseek_r1_distill_training",
        rf"<｜Assistant｜><think>\n|{_DEEPSEEK}|(?=\n<｜tool▁call▁begin｜>)",
        _DEEPSEEK_END,
    ),
    ("deepseek*", rf"{_DEEPSEEK}|(?=\n<｜tool▁call▁begin｜>)", _DEEPSEEK_END),
    ("gemma4_v[6-9]* gemma4_v10*", _GEMMA4 + r"(?:<\|channel>thought\n(?:<channel\|>)?)?", _GEMMA4_END),
    ("gemma4* diffusion_gemma*", _GEMMA4, _GEMMA4_END),
    ("gemma*", r"<start_of_turn>model\n", "<end_of_turn>"),
    ("glm4moe*", r"<\|assistant\|>", _GLM_END),
    ("glm*", r"<\|assistant\|>(?:<think>)?", _GLM_END),
    ("gptoss*", r"<\|start\|>assistant", r"<\|call\|>|<\|return\|>|<\|end\|>(?!<\|start\|>assistant)"),
    ("idefics* smolvlm*", r"\nAssistant:", "<end_of_utterance>"),
    ("inkling*", r"<\|message_model\|>", r"<\|content_model_end_sampling\|>"),
    ("laguna_v4*", "<assistant><think>", "</assistant>"),
    ("laguna_v3*", "<assistant></think>", "</assistant>"),
    ("laguna*", r"<assistant>\n(?:</think>)?", "</assistant>"),
    ("llama*", r"assistant<\|end_header_id\|>\n\n", r"<\|eot_id\|>"),
    ("mistral_v2", r"\[/INST\] ", "<end>"),
    ("mistral* llava*", r"\[/INST\]|\[/TOOL_RESULTS\](?!\[TOOL_RESULTS\])", "<end>|</s>"),
    ("muse*", r"<\|start\|>assistant", r"<\|eot\|>"),
    ("phi3*", r"<\|assistant\|>\n", r"<\|end\|>"),
    ("phi4_mini*", r"<\|assistant\|>", r"<\|end\|>"),
    ("phi4*", r"assistant<\|im_sep\|>", _CHATML_END),
    ("olmo3_think* lfm2_2_5_v3", _CHATML + "(?:<think>)?", _CHATML_END),
    ("qwen3_5_nothink*", _CHATML + r"(?:<think>\n(?:\n</think>\n\n)?)?", _CHATML_END),
    (
        "qwen3_5_think_training qwen3_[68]_training qwen3_thinking_2507_training",
        _CHATML + r"(?:<think>\n(?:\n(?=</think>))?)?",
        _CHATML_END,
    ),
    ("qwen3_[568]* qwen3_thinking* nemotron*", _CHATML + r"(?:<think>\n?)?", _CHATML_END),
    ("qwen* lfm2* olmo3* smollm2*", _CHATML, _CHATML_END),
]
TAKES_PARTS = "idefics* llava* smolvlm smolvlm_training"
_TAKES_STRINGS = "deepseek_r1* deepseekv3 deepseekv3_v? deepseekv3_v3_training"
_TAKES_NULL = "deepseek_r1* deepseekv3_v3*"
# Their models reason, but they never write it.
_RESTORED = {
    "deepseekv3 deepseekv3_training deepseekv3_v2 deepseek_r1_distill deepseek_r1_distill_training "
    "deepseek_r1_distill_v2": "<think>\n{}\n</think>\n\n",
    "olmo3_think*": "<think>{}</think>",
}


class Refused(Exception):
    pass


def is_one_of(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns.split())


def source_of(name):
    if name not in NAMES:
        pytest.skip(f"trl's template {name} is not installed")
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name):
    """One token for each byte, and for each token that the template names."""
    source = source_of(name)
    tokenizer = byte_tokenizer(source)
    pattern = r"<[|｜][^<>\s'+]+?>|<[a-z_]+\|>|<[a-z]+_of_[a-z]+>|\[/?[A-Z_]{3,}\]|</s>|</?assistant>"
    tokenizer.add_special_tokens({"bos_token": "<begin>"})
    tokenizer.add_tokens(sorted(set(re.findall(pattern, source))), special_tokens=True)
    tokenizer.add_tokens(NOT_SPECIAL)
    return tokenizer


def expected_tokens(name, tokenizer, messages, tools, date):
    """Ids, as `~id` where they are context. Raises Refused if the template fails, or loses what it must not."""
    words = {token: f"w{index}w" for token, index in tokenizer.get_added_vocab().items()}
    messages, tools = (_changed(value, functools.partial(_replaced, words)) for value in (messages, tools))
    for patterns, block in _RESTORED.items():
        if is_one_of(name, patterns) and "reasoning_content" in messages[-1] and messages[-1].get("weight", 1):
            block = _replaced(words, block).format(messages[-1].pop("reasoning_content").strip())
            if "tool_calls" in messages[-1] and name != "deepseekv3_v2" and not messages[-1]["content"]:
                messages[-1]["block"] = block
            else:
                messages[-1]["content"] = block + messages[-1]["content"]
    _check_whole(name, messages, tools, date)
    text = _render(name, messages, tools, date)
    text = text.replace("<｜Assistant｜>" + words["<think>"], "<｜Assistant｜><think>")
    text = text.replace("assistant\n" + words["<think>"], "assistant\n<think>") if "olmo3_think" in name else text

    tokens, done = [], 0
    for message, start, end, missing in _turns(name, messages, text):
        if message.get("weight", 1):
            tokens += [~token for token in _ids(tokenizer, text[done:start])]
            tokens += _ids(tokenizer, text[start:end] + missing)
            done = end
    return tokens + [~token for token in _ids(tokenizer, text[done:])]


def _turns(name, messages, text):
    """Each with its message, its start and end, and the end token if the template does not write it."""
    before, end = next((before, end) for patterns, before, end in _GRAMMARS if is_one_of(name, patterns))
    nests, place = is_one_of(name, "*gemma4* diffusion*") and not is_one_of(name, "gemma4_v[26]"), 0
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        opening = r"\n?" if nests and messages[at - 1]["role"] == "tool" else before
        opening = r"(?:<\|turn>model\n)?" if opening != before and name == "diffusion_gemma_training" else opening
        turn = re.compile(f"(?:{opening})(.*?(?:{end}))", re.S).search(text, place)
        if not turn or re.search(r"<\|(start\||turn)>user", turn[1]):
            if message.get("weight", 1):
                raise Refused("the turn does not end")
            place = turn.end() if turn else len(text)
            continue
        if is_one_of(name, _TAKES_NULL) and text.startswith("\n<｜tool▁call▁begin｜>", turn.end()):
            if message.get("weight", 1):
                raise Refused("the turn does not end at its end token")
            turn = re.compile(f"(.*?(?:{end}))", re.S).match(text, turn.end())
        missing, place = "", turn.end()
        if name.startswith("glm") and not re.search(r"<\|(user|observation)\|>\Z", turn[1]):
            missing = "<|observation|>" if "tool_calls" in message else "<|user|>"
        if turn[1].endswith("<｜tool▁call▁end｜>"):
            missing = "<｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
        yield message, turn.start(1), place, missing
        if nests and "tool_calls" in message and at + 1 < len(messages):  # the results, and then the content
            place = re.compile(r"<tool_response\|>(?!<\|tool_response>)").search(text, place).end()
            if content := message["content"].strip():
                runs_on = (
                    is_one_of(name, "gemma4_v5* gemma4_v10* diffusion*")
                    and _next_speaker(messages[at + 1 :]) == "assistant"
                )
                found = re.compile(re.escape(content) + r"(<turn\|>)?" * (not runs_on)).match(text, place)
                yield message, place, (place := found.end()), ""


def _next_speaker(messages):
    return next((message["role"] for message in messages if message["role"] != "tool"), None)


def _ids(tokenizer, text):
    ids = []
    for at, piece in enumerate(re.split(r"w(\d{3})w", text)):
        piece = tokenizer.convert_ids_to_tokens(int(piece)) if at % 2 else piece
        ids += tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=bool(at % 2))
    return ids


def _check_whole(name, messages, tools, date):
    """Renders the chat with a different word added to each string."""
    needed = []

    def numbered(text):
        if text.strip():
            needed.append(f"n{len(needed)}n")
        return text + needed[-1] if text.strip() else text

    copies = []
    for at, message in enumerate(messages):
        copied, last = dict(message), at == len(messages) - 1
        if not (name.startswith("gptoss") and "tool_calls" in message and not last):  # it counts as reasoning
            copied["content"] = numbered(message["content"])
        if last and message.get("weight", 1) and "reasoning_content" in message:
            copied["reasoning_content"] = numbered(message["reasoning_content"])
        if "tool_calls" in message:
            copied["tool_calls"] = [
                call | {"function": _changed(call["function"], numbered)} for call in copied["tool_calls"]
            ]
        copies.append(copied)
    if tools and not is_one_of(name, "deepseekv3* deepseek_r1*"):  # which expect them in the system message
        tools = [tool | {"function": tool["function"] | {"name": numbered(tool["function"]["name"])}} for tool in tools]
    text = _render(name, copies, tools, date)
    if lost := [word for word in needed if word not in text]:
        raise Refused(lost)


def _render(name, messages, tools, date):
    written = []
    for message in map(dict, messages):
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        if is_one_of(name, TAKES_PARTS):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message and is_one_of(name, _TAKES_STRINGS):
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        if "tool_calls" in message and is_one_of(name, _TAKES_NULL):
            message["content"] = message["content"] or None
        written.append(message)
    given = {"bos_token": "<begin>", "eos_token": "<end>", "strftime_now": date.strftime, "documents": None}
    try:
        text = _template(name).render(messages=written, tools=tools, add_generation_prompt=False, **given)
    except (jinja2.TemplateError, TypeError) as error:
        raise Refused(error) from error
    if (block := messages[-1].get("block")) and name.startswith("deepseek"):
        starts = "(?:<｜tool▁calls▁begin｜>|\n)<｜tool▁call▁begin｜>"
        place = re.compile(starts).search(text, max(map(text.rfind, ("<｜User｜>", "<｜tool▁output")))).start()
        header = "<｜Assistant｜>" if messages[-2]["role"] == "user" else "<｜tool▁outputs▁end｜>"
        text = text[:place].removesuffix(header) + header + block + text[place:]  # which they forget before later calls
    return text


@functools.lru_cache(maxsize=1)
def _template(name):
    def fail(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source_of(name))
    return environment.from_string(source, globals={"raise_exception": fail})


def _to_json(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _replaced(words, text):
    for token, word in words.items():
        text = text.replace(token, word)
    return text


def _changed(value, change):
    if isinstance(value, dict):
        return {key: _changed(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
