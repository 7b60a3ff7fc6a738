"""Rewrites what OpenAI's API allows into what chat templates take, where both mean the same."""

from typing import Any

from ep_moe.hf.chat.messages import Chat
from ep_moe.hf.chat.template import CALL, USER, ChatEncoder

_INSTRUCTIONS = "system", "developer"


def fitted(chat: Chat, chats: ChatEncoder, source: str) -> dict[str, Any]:
    """The fields "messages" and "tools". `source` is the chat template's text."""
    messages, template = list(chat.messages), chats.template(chat)
    if "developer" not in source:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    count = next((at for at, each in enumerate(messages) if each["role"] not in _INSTRUCTIONS), len(messages))
    if count > 1 and not ((probe := template.probe(*messages[:count], USER)) and not probe.missing()):
        joined = "\n\n".join(each["content"] for each in messages[:count])
        messages = [messages[0] | {"content": joined}, *messages[count:]]
    both = [
        at for at, each in enumerate(messages) if all(map(each.get, ("content", "reasoning_content", "tool_calls")))
    ]
    # gpt-oss writes both before a call, but its template takes either, and writes that as the reasoning.
    if both and template.probe(USER, CALL | {"content": "a", "reasoning_content": "t"}) is None:
        for at in both:
            joined = "{reasoning_content}\n\n{content}".format_map(messages[at])
            messages[at] = messages[at] | {"content": "", "reasoning_content": joined}
    return {"messages": messages, "tools": chat.tools and [_described(tool) for tool in chat.tools]}


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    """The description is optional, but some templates fail without one."""
    if not isinstance(function := tool.get("function"), dict) or "description" in function:
        return tool
    return tool | {"function": function | {"description": ""}}
