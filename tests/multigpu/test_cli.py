"""The command line under torchrun, started through the scripts in launch/."""

import sys

import pytest

from tests.cli.commands import CHAT_TEMPLATE, ROOT, TORCHRUN, finish, json_lines, on_one_node, start, stock_answers
from tests.multigpu.conftest import free_port
from tests.tiny_models import save_tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


def on_two_nodes(first, second):
    """Two launchers on the loopback address, each with one rank and its own arguments."""
    shared = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    # On the CPU, because each launcher would take the first GPU for its own.
    nodes = [
        start([ROOT / "launch/multi_node.sh", 1, *arguments, "--device", "cpu"], NODE_RANK=str(rank), **shared)
        for rank, arguments in enumerate([first, second])
    ]
    try:
        return [finish(node) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def test_answers_come_once_in_order_and_equal_stock_transformers(checkpoint):
    # Two full batches, then one prompt: the second rank ends with nothing to do but serve its experts.
    prompts = [f"{number} " + "word " * (number % 5) for number in range(33)]
    prompts[1] = "$$x$$ costs $5 on ${local_rank}"  # torchrun would substitute these
    result = on_one_node(2, "generate", checkpoint, *prompts, "--max-new-tokens", 12, "--json")
    assert result.returncode == 0, result.stderr
    answers = json_lines(result.stdout)
    assert [answer["prompt"] for answer in answers] == prompts
    assert [answer["token_ids"] for answer in answers] == stock_answers(checkpoint, prompts, 12)
    assert len(answers[-1]["token_ids"]) > 1


def test_doctor_checks_an_all_to_all():
    result = on_one_node(2, "doctor")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("rank 0 ") == result.stdout.count("rank 1 ") == 1
    assert result.stdout.splitlines()[-1].split()[:2] == ["all-to-all", "ok"]
    assert "world size 2" in result.stdout


def test_a_model_missing_on_one_node_ends_both_with_one_message(checkpoint, tmp_path):
    first, second = on_two_nodes(["generate", checkpoint, "hi"], ["generate", tmp_path / "absent", "hi"])
    assert first.returncode == second.returncode == 1
    (message,) = [line for line in (first.stderr + second.stderr).splitlines() if line.startswith("error: ")]
    assert "absent' is not a folder" in message
    assert message.endswith("(on rank 1)")


_CRASH_ON_RANK_1 = """
import os, transformers
from ep_moe.cli.main import main

def crash(*args, **kwargs):
    raise RuntimeError("rank 1 broke")

if os.environ["RANK"] == "1":
    transformers.GenerationMixin.generate = crash
main()
"""


def test_a_crash_on_one_rank_ends_the_job(checkpoint):
    rank = [sys.executable, "-c", _CRASH_ON_RANK_1, "generate", checkpoint, "a", "b"]
    result = finish(start([sys.executable, *TORCHRUN, "--nproc-per-node", 2, "--no-python", *rank]))
    assert result.returncode == 1
    assert "RuntimeError: rank 1 broke" in result.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_on_two_ranks_equals_stock_transformers():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompts = ["What is the capital of France?", "Why is the sky blue?", "Write a haiku about rain."]
    options = ["--dtype", "float32", "--max-new-tokens", 40, "--json"]
    result = on_one_node(2, "generate", model, *prompts, *options, timeout=1200)
    assert result.returncode == 0, result.stderr
    answers = json_lines(result.stdout)
    assert "Paris" in answers[0]["text"]
    assert [answer["token_ids"] for answer in answers] == stock_answers(model, prompts, 40)
