import re

import pytest
import torch
import transformers
from typer.testing import CliRunner

from ep_moe.cli import doctor, tested
from ep_moe.cli.main import app
from ep_moe.kernels import describe_path
from tests.cli.commands import ROOT


def test_alone_it_reports_versions_and_the_path(device):
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert result.exit_code == 0
    report = {line[:14].strip(): line[14:] for line in result.stdout.splitlines()}
    assert report["torch"] == torch.__version__
    assert report["transformers"] == transformers.__version__
    assert report["rank 0"].endswith(describe_path(device))
    assert report["all-to-all"].startswith("ok")
    assert ("Several would use peer memory" in report["dispatch"]) == (device.type == "cuda")


def test_it_names_a_release_that_the_tests_have_not_run_on(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda package: "3.9.1" if package == "triton" else "5.2.0.dev0")
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    notes = [line[14:] for line in result.stdout.splitlines() if line.startswith("not tested")]
    assert result.exit_code == 0
    assert any(note.startswith("transformers 5.2 on") for note in notes)
    assert not any(note.startswith("triton") for note in notes)


@pytest.mark.parametrize(
    ("card", "torch_version", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "2.11.0+cu130", []),
        ("NVIDIA H200", "2.11.1", []),
        ("NVIDIA GH200 480GB", "2.11.0", ["NVIDIA GH200 480GB"]),
        ("NVIDIA A100-SXM4-80GB", "2.99.0", ["NVIDIA A100-SXM4-80GB", "torch 2.99 on a GPU"]),
        (None, "2.11.0", ["torch 2.11 on the CPU", "transformers 5.17 on the CPU"]),
    ],
)
def test_what_is_tested_depends_on_the_device(card, torch_version, expected):
    notes = tested.untested({"torch": torch_version, "triton": "not installed", "transformers": "5.17.0"}, card)
    assert [note.partition(". Tested")[0] for note in notes] == expected


def test_the_pinned_releases_count_as_tested():
    pinned = dict(re.findall(r"^(\w+)==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert tested.untested({"triton": "not installed"} | pinned, None) == []
