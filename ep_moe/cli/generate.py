"""`ep-moe generate`: answer prompts with a model whose experts are split across the ranks."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ep_moe.cli._options import DeviceOption


class DType(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model folder, or a name on the Hugging Face Hub.")],
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Prompts to answer.")] = None,
    file: Annotated[
        Path | None, typer.Option(readable=False, help="A UTF-8 file with one more prompt on each line.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; above 0 samples.")] = 0.0,
    dtype: Annotated[DType, typer.Option(help="Precision of the weights. auto is the checkpoint's own.")] = DType.auto,
    device: DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each prompt.")] = False,
) -> None:
    """Answer prompts. Under torchrun, the experts and the prompts are split across the ranks."""
    from ep_moe.cli._answers import answer_all
    from ep_moe.cli._job import start_job
    from ep_moe.cli._loading import load_model, load_tokenizer, read_config
    from ep_moe.cli._prompts import check_lengths, collect_prompts, encode_prompts

    if temperature != 0 and not 1e-4 <= temperature <= 1e4:  # logits over it must stay finite
        raise typer.BadParameter(f"{temperature}, expected 0, or 0.0001 to 10000", param_hint="--temperature")
    with start_job(device) as job:
        with job.together():
            # Only rank 0 reads, so the file may be a pipe, or exist on the first machine alone.
            texts = collect_prompts(prompts or [], file) if job.rank == 0 else []
        texts = job.gather(texts)[0]
        with job.together():
            # The cheap checks come before the weights, which may take minutes to download.
            config = read_config(model)
            tokenizer = load_tokenizer(model)
            encoded = encode_prompts(tokenizer, texts)
            check_lengths(config, encoded, max_new_tokens)
        with job.together():
            network = load_model(model, config, dtype.value, job)

        answers = answer_all(network, tokenizer, encoded, job, max_new_tokens=max_new_tokens, temperature=temperature)
        for prompt, answer in zip(texts, answers, strict=True):
            if job.rank == 0:
                line = json.dumps({"prompt": prompt, **asdict(answer)}) if as_json else f"> {prompt}\n{answer.text}\n"
                print(line, flush=True)
