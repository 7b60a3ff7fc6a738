"""The output of `ep-moe generate`: no finished answer is lost, and a job goes on only with its own file."""

import functools
import itertools
import json
import os
import random
import shutil
import signal
from datetime import datetime
from pathlib import Path

import pytest

from ep_moe import SamplingParams
from ep_moe.cli.generate.output import open_output
from ep_moe.cli.generate.prompts import Prompt
from ep_moe.cli.job import Job
from tests.cli.commands import CHAT_TEMPLATE, ep_moe_call, json_lines, stock_answers
from tests.cli.generate.test_command import edit, error, generate
from tests.processes import run_processes
from tests.tiny_models import save_tiny_checkpoint

LONG = 24  # tokens


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


def one_long_prompt_first(folder, short=40):
    records = [{"prompt": "long", "max_tokens": LONG, "ignore_eos": True}]
    records += [{"prompt": str(number), "max_tokens": 2} for number in range(short)]
    (folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "in.jsonl"


def signal_at_step(step, number, rank=0):
    """That rank gets the signal once the ranks have exchanged their answers of so many steps."""
    gather, steps = Job.gather, itertools.count(1)

    def counting(job, value):
        if isinstance(value, tuple) and isinstance(value[0], dict) and job.rank == rank and next(steps) == step:
            signal.raise_signal(number)
        return gather(job, value)

    Job.gather = counting


def lines_of(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


def stopped(number, *arguments):
    call = ep_moe_call(
        "generate", "--max-new-tokens", 12, *arguments, prepare=functools.partial(signal_at_step, 8, number)
    )
    return run_processes([call], as_ranks=False)[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_loses_no_answer_and_goes_on(checkpoint, tmp_path, number):
    command = [checkpoint, "--file", one_long_prompt_first(tmp_path), "--temperature", 1, "--seed", 0, "--output"]
    result = stopped(number, *command, tmp_path / "out")
    assert result.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert ("repeat the command" in result.stderr) == (number != signal.SIGKILL)
    again = generate(*command, tmp_path / "out", "--max-batch-size", 2)
    assert again.exit_code == 0, again.stderr
    assert f"41 of 41 answers written, {LONG} tokens" in again.stderr
    generate(*command, tmp_path / "at-once")
    assert (tmp_path / "out").read_text() == (tmp_path / "at-once").read_text()
    assert {file.name for file in tmp_path.iterdir()} == {"in.jsonl", "out", "at-once"}


def test_without_a_file_the_finished_answers_are_printed(checkpoint, tmp_path):
    result = stopped(signal.SIGINT, checkpoint, "--file", one_long_prompt_first(tmp_path, 5), "--json")
    assert result.returncode == 130
    assert [answer["token_ids"] for answer in json_lines(result.stdout)] == stock_answers(checkpoint, "01234", 2)


@pytest.fixture(scope="module")
def unfinished(checkpoint, tmp_path_factory):
    """A folder with a model, prompts, and an output that has one answer and three that wait."""
    folder = tmp_path_factory.mktemp("unfinished")
    one_long_prompt_first(folder, 3)
    shutil.copytree(checkpoint, folder / "model")
    result = stopped(signal.SIGINT, *_command(folder))
    assert (result.returncode, lines_of(folder / "out"), lines_of(folder / "out.progress")) == (130, 1, 4)
    return folder


def _command(folder):
    return folder / "model", "a", "--max-new-tokens", 2, "--file", folder / "in.jsonl", "--output", folder / "out"


def _rewrite(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def _change_a_weight(folder):
    weights = folder / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_change_a_weight, "begun with another model"),
        (lambda folder: _rewrite(folder / "in.jsonl", b'"2"', b'"3"'), "begun with other prompts"),
        (lambda folder: (folder / "model/chat_template.jinja").write_text(CHAT_TEMPLATE), "another tokenizer"),
        (lambda folder: edit(folder / "model/generation_config.json", eos_token_id=1), "other stop tokens"),
        (["--temperature", 1], "begun with --temperature 0.0, and not 1.0"),
        (["--stop", "."], "begun with --stop None, and not ('.',)"),
        (["--dtype", "bfloat16"], "begun with --dtype auto, and not bfloat16"),
        (lambda folder: (folder / "out").write_text("my notes"), "line 1 is not this job's"),
        (lambda folder: (folder / "out").write_text('{"prompt": "mine", "text": "b"}'), "line 1 is not this job's"),
        (lambda folder: _rewrite(folder / "out", b"\n", b"\nmy notes\n"), "line 2 is not this job's"),
        (lambda folder: (folder / "out.progress").write_text("my notes"), "is not an ep_moe progress file"),
        (lambda folder: _rewrite(folder / "out.progress", b'"version": 2', b'"version": 3'), "format version 3"),
        (lambda folder: _rewrite(folder / "out.progress", b'"index"', b'"inde'), "is damaged"),
    ],
)
def test_another_job_is_refused_and_changes_nothing(unfinished, tmp_path, change, cause):
    shutil.copytree(unfinished, tmp_path, dirs_exist_ok=True)
    options = change if isinstance(change, list) else change(tmp_path) and []
    before = {file: file.read_bytes() for file in tmp_path.glob("out*")}
    assert cause in error(*_command(tmp_path), *(options or []))
    assert {file: file.read_bytes() for file in tmp_path.glob("out*")} == before


def test_a_moved_job_goes_on_and_a_removed_output_starts_again(unfinished, tmp_path):
    for name in ("moved", "removed"):
        shutil.copytree(unfinished, tmp_path / name)
    assert "4 of 5 answers are finished" in generate(*_command(tmp_path / "moved")).stderr
    (tmp_path / "removed/out").unlink()
    assert generate(*_command(tmp_path / "removed"), "--logprobs").exit_code == 0
    moved, removed = (json_lines((tmp_path / name / "out").read_text()) for name in ("moved", "removed"))
    assert [len(answer.pop("logprobs")) for answer in removed] == [len(answer["token_ids"]) for answer in moved]
    assert removed == moved


def test_a_job_that_finished_nothing_leaves_the_output_to_any_other(checkpoint, tmp_path):
    stopped(signal.SIGKILL, checkpoint, "--file", one_long_prompt_first(tmp_path, 0), "--output", tmp_path / "out")
    assert generate(checkpoint, "other", "--output", tmp_path / "out").exit_code == 0
    assert [answer["prompt"] for answer in json_lines((tmp_path / "out").read_text())] == ["other"]


def test_a_second_job_on_one_output_is_refused(checkpoint, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with open_output(tmp_path / "out", [], True):
        for name in ("out", "link"):
            assert "another job is using" in error(checkpoint, "a", "--output", tmp_path / name)
        (tmp_path / "out").unlink()
        assert "another job is using" in error(checkpoint, "a", "--output", tmp_path / "out")
    assert generate(checkpoint, "a", "--output", tmp_path / "out").exit_code == 0


def test_a_job_goes_on_with_the_date_that_its_template_began_with(tmp_path):
    save_tiny_checkpoint(tmp_path / "model", chat_template="{{ messages[0].content }}{{ strftime_now('%Y') }}")
    one_long_prompt_first(tmp_path, 1)
    stopped(signal.SIGINT, *_command(tmp_path))
    _rewrite(tmp_path / "out.progress", f'"started": "{datetime.now().year}'.encode(), b'"started": "1999')
    generate(*_command(tmp_path))
    resumed = json_lines((tmp_path / "out").read_text())[1]["token_ids"]
    edit(tmp_path / "model/generation_config.json", eos_token_id=None)
    assert [resumed] != stock_answers(tmp_path / "model", ["long"], LONG)
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}1999")
    assert [resumed] == stock_answers(tmp_path / "model", ["long"], LONG)


_PROMPTS = [Prompt("", {"prompt": f"é{index}"}, {}, SamplingParams()) for index in range(6)]
_ANSWERS = [{"text": f"\n{index}", "token_ids": [index], "finish_reason": "stop"} for index in range(6)]
_WHOLE = [prompt.record | answer for prompt, answer in zip(_PROMPTS, _ANSWERS, strict=True)]


def _finish(path):
    with open_output(path, _PROMPTS, True) as output:
        left = output.begin({"--seed": 1}, {})
        output.add({index: _ANSWERS[index] for index in left})
        output.end()
    assert json_lines(path.read_text()) == _WHOLE
    return left


def test_both_files_may_be_torn_anywhere(tmp_path):
    for seed in range(200):
        rng, out, progress = random.Random(seed), tmp_path / str(seed), tmp_path / f"{seed}.progress"
        for _ in range(2):
            with open_output(out, _PROMPTS, True) as output:
                left = output.begin({"--seed": 1}, {})
                for index in rng.sample(left, rng.randint(0, len(left))):
                    output.add({index: _ANSWERS[index]})
                header = progress.read_bytes().index(b"\n") + 1
            os.truncate(out, rng.randint(0, out.stat().st_size))
            if progress.exists():  # its first line is on the disk before any answer is written
                os.truncate(progress, rng.randint(header * bool(out.stat().st_size), progress.stat().st_size))
        waiting = progress.read_text().split("\n")[1:-1] if progress.exists() else []
        finished = {*range(lines_of(out)), *(json.loads(line)["index"] for line in waiting)}
        assert set(_finish(out)) == set(range(6)) - finished


def test_a_progress_file_of_version_1_opens(tmp_path):
    shutil.copy(Path(__file__).parent / "fixtures/progress-v1.jsonl", tmp_path / "out.progress")
    (tmp_path / "out").write_text(json.dumps(_WHOLE[0]) + "\n")
    assert _finish(tmp_path / "out") == [1, 2, 4, 5]


def test_a_progress_file_of_version_2_opens(tmp_path):
    shutil.copy(Path(__file__).parent / "fixtures/progress-v2.jsonl", tmp_path / "out.progress")
    with open_output(tmp_path / "out", _PROMPTS[:3], True) as output:
        assert output.begin({"--seed": 1, "--n": "2"}, {}) == [0]
        output.add({0: _ANSWERS[0]})
    assert json_lines((tmp_path / "out").read_text())[1] == {"prompt": "é1", "samples": _ANSWERS[:2]}
    assert output.errors == ["line 3 is empty"]
