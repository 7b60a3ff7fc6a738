"""The Python examples in the README and the manual run as they are printed, and the chart shows the stored results."""

import functools
import json
import re
import runpy

import pytest

from tests.cli.commands import CHAT_TEMPLATE, ROOT
from tests.processes import as_one, run_processes
from tests.tiny_models import GRANITE, save_tiny_checkpoint


@pytest.mark.parametrize(
    ("page", "ranks", "printed"),
    [
        ("README.md", 1, ""),
        ("docs/layers.md", 1, ""),
        ("docs/kernels.md", 1, ""),
        ("docs/sampling.md", 1, ""),
        ("docs/attention.md", 1, ""),
        ("docs/sparse-attention.md", 1, ""),
        ("docs/kda.md", 1, ""),
        ("docs/quantization.md", 1, ""),
        ("docs/planning.md", 1, "1.6 1.0"),
        ("docs/distributed.md", 2, "[4, 5, 6, 7]"),
        ("docs/dispatch.md", 2, "torch.Size([10, 128])"),
        ("docs/training.md", 2, "{'step': 3}"),
        pytest.param("docs/transformers.md", 1, "Paris", marks=pytest.mark.slow),
        pytest.param("docs/inference.md", 2, "Paris", marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    ],
)
def test_examples(tmp_path, page, ranks, printed):
    assert printed in run_examples(tmp_path, page, ranks)


def test_the_inference_guide_on_a_tiny_model(tmp_path):
    folder = save_tiny_checkpoint(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    assert run_examples(tmp_path, "docs/inference.md", 2, model=folder).count("ratio 1.0") == 4


def test_the_export_guide_on_a_tiny_model(tmp_path):
    folder = save_tiny_checkpoint(tmp_path / "model")
    assert "GraniteMoeForCausalLM" in run_examples(tmp_path, "docs/export.md", 1, model=folder)


def test_the_chart_shows_each_case_that_has_a_peer():
    """If it no longer does, run `python -m benchmarks.chart`."""
    ratios = [
        f"{min([*case['peers'].values(), case.get('torch_us', 1e9)]) / case['us']:.2f}"
        for name in ("experts", "mla", "sparse", "kda", "sampling")
        for case in json.loads((ROOT / f"benchmarks/results/h100-{name}.json").read_text())["results"]
        if case["peers"]
    ]
    assert len(ratios) > 20
    assert re.findall(r">(\d\.\d\d)</text>", (ROOT / "docs/speed.svg").read_text(encoding="utf-8")) == ratios


def run_examples(tmp_path, page, ranks, model=GRANITE):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    (tmp_path / "example.py").write_text("\n".join(examples).replace(GRANITE, str(model)), encoding="utf-8")
    script = functools.partial(runpy.run_path, str(tmp_path / "example.py"), run_name="__main__")
    result = as_one(run_processes([script] * ranks, as_ranks=ranks > 1, timeout=1200))
    assert result.returncode == 0, result.stderr
    return result.stdout
