"""From the user's text to token ids."""

from pathlib import Path
from typing import Any

from ep_moe.cli._errors import CommandError, failing_as


def collect_prompts(arguments: list[str], file: Path | None) -> list[str]:
    """The prompts on the command line, then those in the file."""
    for number, prompt in enumerate(arguments, start=1):
        if not prompt.strip():
            raise CommandError(f"prompt {number} is empty")
        with failing_as(f"prompt {number} is not UTF-8"):
            prompt.encode()
    prompts = arguments if file is None else arguments + _read_lines(file)
    if not prompts:
        raise CommandError("no prompts: give them after the model, or with --file")
    return prompts


def encode_prompts(tokenizer: Any, prompts: list[str]) -> list[list[int]]:
    """Each prompt's token ids: as a user's turn if the tokenizer has a chat template, else as text to continue."""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        with failing_as("the model's chat template fails"):
            encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        encoded = tokenizer(prompts)["input_ids"]
    for number, ids in enumerate(encoded, start=1):
        if not ids:
            raise CommandError(f"the model's tokenizer turns prompt {number} into no tokens")
    return encoded


def check_lengths(config: Any, prompts: list[list[int]], max_new_tokens: int) -> None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    for number, ids in enumerate(prompts, start=1):
        if limit and len(ids) + max_new_tokens > limit:
            raise CommandError(
                f"prompt {number} has {len(ids)} tokens, which with --max-new-tokens {max_new_tokens} "
                f"is past the model's max_position_embeddings of {limit}"
            )


def _read_lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read the prompt file '{file}': {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(f"the prompt file '{file}' is not UTF-8 (line {line}): save it as UTF-8") from error
    if "\0" in text:  # UTF-16 can pass for UTF-8
        raise CommandError(f"the prompt file '{file}' is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    # Not splitlines, which also breaks at form feeds and Unicode separators inside a prompt.
    prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise CommandError(f"the prompt file '{file}' is empty")
    return prompts
