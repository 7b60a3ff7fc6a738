"""Models on the Hub, in the Engine and in `ep-moe generate`."""

import functools
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from ep_moe import Engine, SamplingParams
from tests.cli.commands import CHAT_TEMPLATE, ep_moe_call, json_lines, stock_answers
from tests.cli.generate.test_command import answers, edit, error, generate
from tests.cli.generate.test_output import one_long_prompt_first, signal_at_step
from tests.processes import as_one, run_processes
from tests.stand_in_hub import NAME, connect
from tests.tiny_models import save_tiny_checkpoint


def two_commits(folder, family="granitemoe"):
    """The second has other weights, another template and other stop tokens."""
    old = save_tiny_checkpoint(folder / "old", family, CHAT_TEMPLATE)
    new = shutil.copytree(old, folder / "new")
    weights = load_file(old / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].flip(0)}, new / "model.safetensors")
    (new / "chat_template.jinja").write_text("new " + CHAT_TEMPLATE)
    edit(new / "generation_config.json", eos_token_id=list(range(257)))
    return old, new


def push_after_the_first_file(hub, old, new):
    first = hub.push(old)
    hub.after_download = lambda filename: hub.head == first and hub.push(new)


def test_the_engine_reads_one_commit(hub, tmp_path):
    old, new = two_commits(tmp_path)
    push_after_the_first_file(hub, old, new)
    ours, expected = (Engine.from_pretrained(name, cache_tokens=64) for name in (NAME, old))
    assert len(hub.commits) == 2
    assert ours.tokenizer.chat_template == CHAT_TEMPLATE
    greedy = SamplingParams(temperature=0, max_tokens=4)
    assert ours.generate(["hi"], greedy) == expected.generate(["hi"], greedy)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_the_command_reads_one_commit_on_all_ranks(hub, tmp_path, family):
    old, new = two_commits(tmp_path, family)
    push_after_the_first_file(hub, old, new)
    prepares = [functools.partial(connect, hub.url, f"{hub.cache}-{rank}") for rank in range(2)]  # as on two hosts
    command = "generate", NAME, "a", "b", "--max-new-tokens", 4, "--json"
    result = as_one(run_processes([ep_moe_call(*command, prepare=prepare) for prepare in prepares]))
    assert result.returncode == 0, result.stderr
    assert [answer["token_ids"] for answer in json_lines(result.stdout)] == stock_answers(old, "ab", 4)


@pytest.mark.parametrize(
    "filename", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"]
)
def test_too_many_requests_is_reported_as_such(hub, tmp_path, filename):
    hub.failing[filename] = 429
    commit = hub.push(save_tiny_checkpoint(tmp_path / "ours", chat_template=CHAT_TEMPLATE))
    for revision in (None, commit):
        with pytest.raises(OSError, match=f"{filename}.*429"):
            Engine.from_pretrained(NAME, revision=revision, cache_tokens=64)
    hub.push(save_tiny_checkpoint(tmp_path / "stock", "mixtral", CHAT_TEMPLATE))
    assert "429" in error(NAME, "hi")


def _connect_and_stop(url, cache):
    connect(url, cache)
    signal_at_step(8, signal.SIGTERM)


def test_a_job_goes_on_at_the_commit_that_it_began_with(hub, tmp_path):
    old, new = two_commits(tmp_path)
    hub.push(old)
    options = "--max-new-tokens", 12, "--file", one_long_prompt_first(tmp_path, 2)
    command, prepare = (
        (NAME, *options, "--output", tmp_path / "out"),
        functools.partial(_connect_and_stop, hub.url, hub.cache),
    )
    assert run_processes([ep_moe_call("generate", *command, prepare=prepare)], as_ranks=False)[0].returncode == 143
    hub.push(new)
    assert "2 of 3 answers are finished" in generate(*command).stderr
    assert json_lines((tmp_path / "out").read_text()) == answers(old, *options)
