"""`ep-moe train` on several ranks, started through the scripts in launch/."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

from ep_moe import load_adapters
from tests.cli.commands import ROOT, finish, on_one_node, start
from tests.cli.test_train import SMALL, series, stock, train, write_sentences  # noqa: F401 (a fixture)
from tests.multigpu.conftest import free_port
from tests.tiny_models import save_tiny_checkpoint
from tests.training.models import assert_match

STEPS = 16


@pytest.fixture
def job(tmp_path, train):  # noqa: F811
    """A run's arguments, and the folder of that run in one process."""
    model = save_tiny_checkpoint(tmp_path / "model", "deepseek_v3")
    arguments = [model, write_sentences(tmp_path / "data.jsonl"), *SMALL, "--steps", STEPS, "--aux-loss", 0.01]
    train(*arguments, "--z-loss", 1e-3)
    return [*arguments, "--z-loss", 1e-3, "--output", tmp_path / "split"], tmp_path / "run"


def _assert_follows(folder, uninterrupted):
    for name in ("loss", "aux_loss", "eval_loss"):
        assert series(folder, name) == pytest.approx(series(uninterrupted, name), rel=1e-4)


def _kill_after_a_checkpoint(launcher, folder):
    deadline = time.monotonic() + 150
    while not (folder / "metrics.jsonl").exists() or (folder / "metrics.jsonl").read_text().count("\n") < 6:
        assert launcher.poll() is None, launcher.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    for rank in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
        os.kill(int(rank), signal.SIGKILL)
    assert finish(launcher).returncode != 0
    assert max(series(folder, "loss")) < STEPS


def test_a_killed_run_resumes_at_other_world_sizes(job, tmp_path, train):  # noqa: F811
    arguments, uninterrupted = job
    _kill_after_a_checkpoint(
        start([ROOT / "launch/one_node.sh", 2, "train", *arguments, "--save-every", 3]), tmp_path / "split"
    )
    if os.cpu_count() >= 4:
        four = shutil.copytree(tmp_path / "split", tmp_path / "four")
        result = on_one_node(4, "train", *arguments, "--ep-size", 2, "--output", four)
        assert "resuming after step" in result.stdout, result.stderr
        _assert_follows(four, uninterrupted)
    assert "resuming after step" in train(*arguments)
    _assert_follows(tmp_path / "split", uninterrupted)


def test_deepspeed_follows_the_same_loss_and_resumes(job, tmp_path, train):  # noqa: F811
    arguments, uninterrupted = job
    options = ["--backend", "deepspeed", "--save-every", 3]
    _kill_after_a_checkpoint(start([ROOT / "launch/one_node.sh", 2, "train", *arguments, *options]), tmp_path / "split")
    assert "has DeepSpeed ranks 2, not 1" in train(*arguments, *options, fails=True)
    if torch.cuda.device_count() == 1:  # DeepSpeed's launcher gives each rank a card of its own
        result = on_one_node(2, "train", *arguments, *options)
    else:
        result = finish(start([ROOT / "launch/deepspeed.sh", 2, *arguments], MASTER_PORT=str(free_port())))
    assert result.returncode == 0, result.stderr
    assert "resuming after step" in result.stdout
    _assert_follows(tmp_path / "split", uninterrupted)


def test_a_bad_line_on_one_rank_ends_a_slurm_job_with_one_message(tmp_path):
    """Stand-ins for Slurm's two commands run the job on this machine."""
    for name, script in {"scontrol": "echo 127.0.0.1", "srun": 'shift; SLURM_NODEID=0 exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "my data.jsonl").write_text('{"text": "fine"}\n{"text": broken}\n')
    arguments = [save_tiny_checkpoint(tmp_path / "model"), tmp_path / "my data.jsonl", "--output", tmp_path / "run"]
    slurm = {"SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "1", "RANKS_PER_NODE": "2"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}
    result = finish(start([ROOT / "launch/slurm.sbatch", "train", *arguments], **environment))
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.returncode == 1
    assert "my data.jsonl, line 2: not JSON" in message


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_the_readme_fine_tunes_granite(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    subprocess.run(["make", "finetune", f"VENV={sys.prefix}", f"OUTPUT={tmp_path}"], cwd=ROOT, check=True)
    before, after = series(tmp_path, "eval_loss").values()
    assert after < before / 2
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(
        "Convert 3 hours.", return_tensors="pt"
    ).input_ids
    exported = stock(tmp_path / "model")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=exported.dtype)
    adapted = load_adapters(tmp_path / "adapters.safetensors", base)
    with torch.no_grad():
        tolerance = 1e-4 if exported.dtype == torch.float32 else 5e-2
        assert_match({"logits": exported(ids).logits}, {"logits": adapted(ids).logits}, tolerance)
