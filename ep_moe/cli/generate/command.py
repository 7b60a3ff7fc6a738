"""`ep-moe generate`: answer prompts with a model whose experts are split across the ranks."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ep_moe.cli.options import DEFAULT_TIMEOUT, DeviceOption, TimeoutOption
from ep_moe.engine import SamplingParams


class DType(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model folder, a GGUF file, or a name on the Hub.")],
    texts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Prompts to answer.")] = None,
    file: Annotated[
        Path | None, typer.Option(readable=False, help="More prompts, one on each line: UTF-8 text, or JSONL.")
    ] = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Read --file as JSONL whatever it looks like.")] = False,
    columns_are_data: Annotated[
        bool, typer.Option("--columns-are-data", help="Take no JSONL field, such as temperature, for a setting.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option(readable=False, help="A new JSONL file for the answers, or one left unfinished.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSONL, not text.")] = False,
    chat: Annotated[
        bool | None, typer.Option(help="Apply the chat template to text prompts. Default: if there is one.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A folder or Hub name. Default: the model's own.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; above 0 samples.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among so many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that reach this mass.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="The first prompt's seed. The others count up from it.")] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add each token's log-probability to JSONL.")] = False,
    max_batch_size: Annotated[int, typer.Option(min=1, help="The prompts that a rank runs at once.")] = 64,
    dtype: Annotated[DType, typer.Option(help="Precision of the weights. auto is the checkpoint's own.")] = DType.auto,
    device: DeviceOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
) -> None:
    """Answer prompts. Under torchrun, the experts and the prompts are split across the ranks."""
    from ep_moe.cli.generate.run import Options, answer_prompts
    from ep_moe.cli.job import start_job

    try:
        common = SamplingParams(
            temperature=temperature, top_k=top_k, top_p=top_p, max_tokens=max_new_tokens, seed=seed, logprobs=logprobs
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if logprobs and not (as_json or output):
        raise typer.BadParameter("it needs --json or --output", param_hint="--logprobs")
    options = Options(
        model=model, texts=texts or [], file=file, jsonl=jsonl, columns_are_data=columns_are_data, output=output,
        as_json=as_json or output is not None, chat=chat, tokenizer=tokenizer, common=common,
        max_batch_size=max_batch_size, dtype=dtype.value,
    )  # fmt: skip
    with start_job(device, timeout) as job:
        status = answer_prompts(options, job)
    raise typer.Exit(status)
