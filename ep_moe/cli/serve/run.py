"""What `ep-moe serve` does on each rank. The cheap checks come before the weights, which may take minutes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ep_moe.cli.errors import CommandError, describe, failing_as
from ep_moe.cli.job import Job, start_job
from ep_moe.cli.loading import load_engine, load_tokenizer, pin, read_for_generation
from ep_moe.cli.options import Device
from ep_moe.cli.terminal import deferred_signals
from ep_moe.engine import Engine, SamplingParams
from ep_moe.hf.integrity import tokenizer_digest
from ep_moe.parallel.collectives import check_same, world_group
from ep_moe.parallel.digests import digest_of
from ep_moe.protocol.defaults import model_defaults
from ep_moe.protocol.parsing import check_template
from ep_moe.server.messages import Failed, Stopped
from ep_moe.server.settings import Settings
from ep_moe.server.startup import Frontend, connect
from ep_moe.server.worker import Link, Worker

_KEY_VARIABLE = "EP_MOE_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    tokenizer: str | None
    api_key_file: Path | None
    response_template: Path | None
    model_defaults: bool
    dtype: str
    device: Device | None
    timeout: float
    engine: dict[str, Any]  # keywords of `Engine.from_pretrained`


def run_server(options: Options, settings: Settings) -> int:
    """Return the exit status."""
    frontend, failure = None, None
    try:
        if int(os.environ.get("RANK", 0)) == 0:
            frontend = _start_frontend(options, settings)
    except CommandError as error:
        failure = error  # the other ranks hear of it once they have joined
    with ExitStack() as stack:
        if frontend is not None:
            stack.callback(frontend.wait)
            stack.enter_context(_reporting_failure(link := frontend.link))
        job = stack.enter_context(start_job(options.device, options.timeout))
        with job.together():
            if failure is not None:
                raise failure
        address: Any = job.gather(frontend and frontend.address)[0]
        with job.together():
            if frontend is None:
                with failing_as(f"cannot reach rank 0 at {address.host}"):
                    stack.enter_context(_reporting_failure(link := connect(address, job.rank)))
        engine, defaults = _load(options, job)
        signals = stack.enter_context(deferred_signals())
        Worker(engine, link).run(defaults, lambda: bool(signals.received))
        link.close(Stopped())
        del engine  # its CUDA graphs must go before the process group
        return 0 if frontend is None or frontend.wait() else 1


@contextmanager
def _reporting_failure(link: Link) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        link.close(Failed(describe(error) if isinstance(error, Exception) else type(error).__name__))
        raise


def _start_frontend(options: Options, settings: Settings) -> Frontend:
    key = _api_key(options.api_key_file)
    if key is not None and settings.key_is_waived:
        raise CommandError(f"--no-api-key contradicts {_KEY_VARIABLE}, which is set")
    template = None
    if options.response_template is not None:
        with failing_as(f"cannot use the response template '{options.response_template}'"):
            check_template(template := json.loads(options.response_template.read_bytes()))
    with failing_as(f"cannot serve on {settings.host}, port {settings.port}"):
        return Frontend(replace(settings, api_key=key, response_template=template))


def _api_key(file: Path | None) -> str | None:
    """No message shows the key, or the file's name, which may be the key by mistake."""
    try:
        key = os.environ.get(_KEY_VARIABLE) if file is None else file.read_text(encoding="latin-1")
    except OSError as error:
        raise CommandError(f"cannot read --api-key-file: {error.strerror}") from None
    if key is not None and not re.fullmatch("[!-~]+", key := key.strip()):
        source = _KEY_VARIABLE if file is None else "--api-key-file"
        raise CommandError(f"{source} must hold one word of ASCII, and not be empty")
    return key


def _load(options: Options, job: Job) -> tuple[Engine, SamplingParams]:
    with job.together(), failing_as("the ranks were not started alike"):
        check_same("whether --tokenizer is given", options.tokenizer is not None, world_group())
    revision = pin(options.model, None, job)
    tokenizer_revision = options.tokenizer and pin(options.tokenizer, None, job)
    with job.together():
        tokenizer = load_tokenizer(options.tokenizer, tokenizer_revision) if options.tokenizer else None
        model = read_for_generation(options.model, revision, tokenizer)
        if model.why_no_engine is not None:
            raise CommandError(f"the model '{options.model}' cannot be served: {model.why_no_engine}")
        tokenizer, own_template = model.vocabulary.tokenizer, options.response_template is None
        if own_template and (template := getattr(tokenizer, "response_template", None)):
            with failing_as("cannot use the tokenizer's response template, so give --response-template"):
                check_template(template)
        with failing_as(f"cannot use the generation_config.json of '{options.model}'"):
            defaults = SamplingParams(**(model_defaults(options.model, revision) if options.model_defaults else {}))
    with job.together(), failing_as("the ranks were not started alike"):
        checksum = digest_of([tokenizer_digest(tokenizer), model.vocabulary.end_tokens])[:8]
        check_same("the checksum of the tokenizer and the stop tokens", checksum, world_group())
    with job.together():
        engine = load_engine(
            options.model, options.dtype, job, tokenizer=tokenizer, revision=revision, **options.engine
        )
    return engine, defaults
