"""Random chats under every template that trl ships."""

import json
import random
from datetime import datetime

import pytest

from ep_moe.hf.chat.template import ChatEncoder
from tests.hf.chat.chats import encode_with, prompt_ids
from tests.hf.chat.oracle import (
    NAMES,
    NOT_SPECIAL,
    TAKES_PARTS,
    Refused,
    expected_tokens,
    is_one_of,
    tokenizer_for,
)

DATE = datetime(2020, 2, 3)
_PHRASES = ["Yes.", "Yes.", "añ 日本", "Run:\n```\nls -l\n```", "```", "<b>", 'a "b" \\n', "assistant", "x\n\ny", "12"]
_OFTEN = (
    "qwen3 qwen3_training qwen3_5_think glm4moe glm5_3 gptoss deepseekv3 deepseekv3_v3 deepseekv4_1_flash gemma4_v5"
)
_EVERY_TEMPLATE = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if is_one_of(name, _OFTEN) else pytest.mark.slow) for name in NAMES]
)


def _random_chat(rng, special):
    """In the one form that the oracle takes. Each chat has only some features, as few templates have them all."""
    reasons, calls, parallel, talks = (rng.random() < share for share in (0.5, 0.6, 0.4, 0.4))

    def text(empty=0.1):
        if rng.random() < empty:
            return ""
        pieces = rng.choices([*_PHRASES, *rng.choices(special, k=3), rng.choice(NOT_SPECIAL)], k=rng.randint(1, 3))
        # A message that starts with <think> would be reasoning.
        return " ".join(["So", *pieces] if pieces[0] in NOT_SPECIAL else pieces) + rng.choice(["", "", "\n", " "])

    def answer(content, **more):
        more |= {"reasoning_content": text(0)} if reasons and rng.random() < 0.7 else {}
        return {"role": "assistant", "content": content} | more | ({"weight": 0} if rng.random() < 0.1 else {})

    messages = [{"role": "system", "content": text(0)}] * (rng.random() < 0.4)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text(0.05)})
        for _ in range(rng.randint(0, 2) * calls):
            ids = [f"call{rng.randrange(10**5):05}" for _ in range(rng.randint(1, 1 + parallel))]
            functions = [{"name": "look", "arguments": {"at": text(), "depth": 2, "more": [text()]}} for _ in ids]
            made = [{"type": "function", "id": id, "function": f} for id, f in zip(ids, functions, strict=True)]
            messages.append(answer(text() if talks else "", tool_calls=made))
            messages += [{"role": "tool", "tool_call_id": id, "name": "look", "content": text(0)} for id in ids]
        messages.append(answer(text()))
    if calls and rng.random() < 0.3:  # end on a call, or on its result
        ends = [at + 1 for at, message in enumerate(messages) if "tool_calls" in message or message["role"] == "tool"]
        messages = messages[: rng.choice(ends or [len(messages)])]
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": text(0)}}, "required": []}
    tool = {"type": "function", "function": {"name": "look", "description": text(0), "parameters": parameters}}
    return messages, [tool] if calls and rng.random() < 0.6 else None


def _as_users_write(rng, messages, tools):
    """The same chat in any of the forms that mean the same."""
    written = json.loads(json.dumps(messages))
    for message in written:
        content = message["content"]
        if rng.random() < 0.2:
            cut = rng.randint(0, len(content))
            message["content"] = [{"type": "text", "text": part} for part in (content[:cut], content[cut:])]
        elif not content and "tool_calls" in message and rng.random() < 0.5:
            message["content"] = None
        if "reasoning_content" in message:
            message[rng.choice(["reasoning_content", "thinking", "reasoning"])] = message.pop("reasoning_content")
        for call in message.get("tool_calls", []):
            if rng.random() < 0.5:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        message.setdefault("tool_calls", rng.choice([None, []]))
    return {"messages": written, "tools": json.dumps(tools) if rng.random() < 0.3 else tools}


def _shown(tokenizer, tokens):
    return "".join(f"⟦{tokenizer.decode(t)}⟧" if t >= 0 else tokenizer.decode(~t) for t in tokens).replace("⟧⟦", "")


@_EVERY_TEMPLATE
def test_random_chats_have_exactly_the_right_targets(name):
    tokenizer, rng = tokenizer_for(name), random.Random(name)
    special = [token for token in sorted(tokenizer.get_added_vocab()) if token not in NOT_SPECIAL and '"' not in token]
    encode, accepted = encode_with(tokenizer, DATE), 0
    for _ in range(40):
        messages, tools = _random_chat(rng, special)
        record = _as_users_write(rng, messages, tools)
        try:
            expected = expected_tokens(name, tokenizer, messages, tools, DATE)
        except Refused:
            with pytest.raises(
                ValueError, match=r"the chat template (fails|leaves out)|no token to end it|before the end"
            ):
                encode(record)
            continue
        tokens = encode(record)
        if tokens != expected:
            assert _shown(tokenizer, tokens) == _shown(tokenizer, expected)
        assert tokens == expected
        accepted += 1
    assert accepted >= 5


@_EVERY_TEMPLATE
def test_prompts_are_those_of_transformers(name):
    tokenizer = tokenizer_for(name)
    chats = ChatEncoder(tokenizer)
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(_PHRASES[1:5])]
    stock = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    stock = stock if is_one_of(name, TAKES_PARTS) else messages
    assert (
        prompt_ids(chats, messages[:3])
        == tokenizer.apply_chat_template(stock[:3], add_generation_prompt=True).input_ids
    )
    assert prompt_ids(chats, messages) == tokenizer.apply_chat_template(stock, continue_final_message=True).input_ids
