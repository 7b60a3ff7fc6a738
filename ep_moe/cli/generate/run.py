"""What `ep-moe generate` does on each rank. The cheap checks come before the weights, which may take minutes."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ep_moe.cli.errors import CommandError, failing_as
from ep_moe.cli.generate.answers import Collector
from ep_moe.cli.generate.output import OutputFile, open_output
from ep_moe.cli.generate.prompts import Prompt, collect_prompts, encode_prompts
from ep_moe.cli.generate.transformers import run_transformers
from ep_moe.cli.job import Job
from ep_moe.cli.loading import TextModel, load_engine, load_model, load_tokenizer, pin, read_for_generation
from ep_moe.cli.terminal import notify
from ep_moe.engine import Engine, SamplingParams
from ep_moe.hf.integrity import check_export, check_same_model, model_digest, tokenizer_digest
from ep_moe.parallel.collectives import check_same, world_group
from ep_moe.parallel.digests import digest_of


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    texts: list[str]
    file: Path | None
    jsonl: bool
    columns_are_data: bool
    output: Path | None
    as_json: bool
    chat: bool | None
    tokenizer: str | None
    common: SamplingParams
    max_batch_size: int
    dtype: str

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the answers depend on, by flag."""
        names = "temperature", "top_k", "top_p", "seed", "logprobs"
        values = {name: getattr(self.common, name) for name in names} | {"max_new_tokens": self.common.max_tokens}
        values |= {"chat": self.chat, "columns_are_data": self.columns_are_data, "dtype": self.dtype}
        return {f"--{name.replace('_', '-')}": value for name, value in values.items()}


def answer_prompts(options: Options, job: Job) -> int:
    """Return the exit status."""
    files = {"--file": options.file, "--output": options.output, "--tokenizer given": options.tokenizer is not None}
    _check_ranks_agree(options.settings | files | {"the checksum of the prompts": digest_of(options.texts)[:8]}, job)
    with ExitStack() as stack:
        # Only rank 0 reads and writes, so a file may be a pipe, or exist on the first machine alone.
        prompts, output = [], None
        with job.together():
            if job.rank == 0:
                prompts = _read_prompts(options)
                output = stack.enter_context(open_output(options.output, prompts, options.as_json))
        shared: Any = output and (prompts, output.origin, isinstance(output, OutputFile))
        prompts, origin, is_resumable = job.gather(shared)[0]

        names = filter(None, (options.model, options.tokenizer))
        commits = {name: pin(name, origin.commits.get(name), job) for name in names}
        revision = commits[options.model]
        with job.together():
            tokenizer = load_tokenizer(options.tokenizer, commits[options.tokenizer]) if options.tokenizer else None
            model = read_for_generation(options.model, revision, tokenizer)
            tokenizer, ends = model.vocabulary.tokenizer, model.vocabulary.end_tokens
            vocabulary = digest_of([tokenizer_digest(tokenizer), ends])
            encoded = encode_prompts(prompts, tokenizer, model.config, options.chat, origin.started)
        _check_ranks_agree({"the checksum of the tokenizer and the stop tokens": vocabulary[:8]}, job)

        # A later job may resume the output only if all of this is the same. The keys are words of its error message.
        identity = options.settings
        with job.together(), failing_as(f"cannot load the weights of '{options.model}'"):
            if model.why_no_engine is not None:  # the Engine checks these itself
                check_same_model(options.model, revision, world_group())
                check_export(Path(options.model), world_group())
            if is_resumable:
                identity["another model"] = model_digest(options.model, revision, world_group())
                identity["another tokenizer or other stop tokens"] = vocabulary
                identity["other prompts"] = digest_of([prompt.record for prompt in prompts])
        with job.together():
            left = output.begin(identity, commits) if output else []
        left = job.gather(left)[0]

        mine = left[job.rank :: job.world]
        lengths = [len(encoded[index]) + prompts[index].params.max_tokens for index in left]
        with job.together():
            loaded = _load(options, model, revision, lengths, job) if left else None
        collector = Collector(mine, output, job)
        ids, params = [encoded[index] for index in mine], [prompts[index].params for index in mine]
        with collector.collecting():
            if isinstance(loaded, Engine):
                with closing(loaded._steps(ids, params)) as steps:
                    for step in steps:
                        if not collector.add(step):
                            break
            elif loaded is not None:
                run_transformers(loaded, model.vocabulary, options.max_batch_size, job, ids, params, collector)
        return collector.exit_status


def _check_ranks_agree(values: dict[str, Any], job: Job) -> None:
    with job.together(), failing_as("the ranks were not started alike"):
        for name, value in values.items():
            check_same(name, value, world_group())


def _read_prompts(options: Options) -> list[Prompt]:
    prompts = collect_prompts(
        options.texts, options.file, options.common, jsonl=options.jsonl, columns_are_data=options.columns_are_data
    )
    for prompt in prompts:
        if prompt.params.logprobs and not options.as_json:
            raise CommandError(f'"logprobs" in {prompt.place} needs --json or --output')
    return prompts


def _load(options: Options, model: TextModel, revision: str | None, lengths: list[int], job: Job) -> Any:
    """An Engine, or else transformers' model. `lengths` are those that the prompts of all ranks may reach."""
    if model.why_no_engine is None:
        sizes = {"max_seq_len": max(lengths), "max_batch_size": min(options.max_batch_size, len(lengths))}
        tokenizer = model.vocabulary.tokenizer
        return load_engine(options.model, options.dtype, job, tokenizer=tokenizer, revision=revision, **sizes)
    if job.rank == 0:
        notify(f"running through transformers, which is slower: {model.why_no_engine}")
    return load_model(options.model, model.config, options.dtype, job, revision)
