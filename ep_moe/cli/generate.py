"""`ep-moe generate`: answer prompts with a model whose experts are split across the ranks."""

import sys
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ep_moe.cli._options import DeviceOption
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
        Path | None, typer.Option(readable=False, help="More prompts, one on each line: UTF-8 text, or a .jsonl file.")
    ] = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Read --file as JSONL whatever its name.")] = False,
    output: Annotated[Path | None, typer.Option(readable=False, help="A new JSONL file for the answers.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSONL, not text.")] = False,
    chat: Annotated[bool, typer.Option(help="Apply the chat template to text prompts.")] = True,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; above 0 samples.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among so many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that reach this mass.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="The first prompt's seed. The others count up from it.")] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add each token's log-probability to JSONL.")] = False,
    max_batch_size: Annotated[int, typer.Option(min=1, help="The prompts that a rank runs at once.")] = 64,
    dtype: Annotated[DType, typer.Option(help="Precision of the weights. auto is the checkpoint's own.")] = DType.auto,
    device: DeviceOption = None,
) -> None:
    """Answer prompts. Under torchrun, the experts and the prompts are split across the ranks."""
    from ep_moe.cli._answers import engine_answers
    from ep_moe.cli._job import start_job
    from ep_moe.cli._loading import load_engine, load_model, read_for_generation
    from ep_moe.cli._prompts import check_fit, collect_prompts, encode_prompts, params_of
    from ep_moe.cli._results import open_output, write_results
    from ep_moe.cli._stock_answers import check_stock_can, stock_answers

    try:
        common = SamplingParams(
            temperature=temperature, top_k=top_k, top_p=top_p, max_tokens=max_new_tokens, seed=seed, logprobs=logprobs
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if logprobs and not (as_json or output):
        raise typer.BadParameter("it needs --json or --output", param_hint="--logprobs")
    with start_job(device) as job, ExitStack() as files:
        with job.together():
            # Only rank 0 reads and writes, so a file may be a pipe, or exist on the first machine alone.
            prompts = collect_prompts(texts or [], file, jsonl) if job.rank == 0 else []
            out = files.enter_context(open_output(output)) if output and job.rank == 0 else sys.stdout
        prompts = job.gather(prompts)[0]
        with job.together():
            # The cheap checks come before the weights, which may take minutes to download.
            params = params_of(prompts, common)
            config, tokenizer, unsupported = read_for_generation(model)
            encoded = encode_prompts(tokenizer, prompts, chat)
            check_fit(config, prompts, encoded, params)
            if unsupported:
                check_stock_can(prompts, common, unsupported)
        with job.together():
            if unsupported:
                if job.rank == 0:
                    print(f"running through transformers, which is slower: {unsupported}", file=sys.stderr)
                network = load_model(model, config, dtype.value, job)
                news = stock_answers(network, tokenizer, encoded, common, max_batch_size, job)
            else:
                longest = max(len(ids) + own.max_tokens for ids, own in zip(encoded, params, strict=True))
                sizes = {"max_seq_len": longest, "max_batch_size": min(max_batch_size, len(prompts))}
                news = engine_answers(load_engine(model, dtype.value, job, tokenizer, **sizes), encoded, params, job)
        write_results(news, prompts, out, as_json or bool(output), job)
