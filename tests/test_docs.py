"""What the README and the manual print is true: their Python runs, and so does that of release 0.1.0."""

import functools
import json
import re
import runpy

import pytest

from tests.cli.commands import CHAT_TEMPLATE, ROOT
from tests.processes import as_one, run_processes
from tests.tiny_models import GRANITE, save_tiny_checkpoint

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
RELEASED = "tests/fixtures/examples-0.1.0"  # each page's Python as that release printed it; never edit these

# The ranks that a script runs on, and a pattern for what they print. Any other script runs alone.
EXPECTED = {
    f"{RELEASED}/dispatch.txt": (2, r"torch.Size\(\[10, 128\]\)"),
    f"{RELEASED}/distributed.txt": (2, r"\[4, 5, 6, 7\]"),
    f"{RELEASED}/inference.txt": (2, r"(ratio 1\.0.*){4}"),
    f"{RELEASED}/planning.txt": (1, r"1\.6 1\.0"),
    f"{RELEASED}/training.txt": (2, r"\{'step': 3\}"),
    "docs/export.md": (1, "GraniteMoeForCausalLM"),
}
# What the trained model prints besides.
EXPECTED_OF_GRANITE = {f"{RELEASED}/inference.txt": "Paris", f"{RELEASED}/transformers.txt": "Paris"}


def distinct_scripts():
    """By name. A page's blocks continue each other, and a page that still prints the release's code is left out."""
    scripts = {f"{RELEASED}/{file.name}": file.read_text(encoding="utf-8") for file in (ROOT / RELEASED).iterdir()}
    for name, page in PAGES.items():
        script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        if script and script not in scripts.values():
            scripts[name] = script
    return dict(sorted(scripts.items()))


SCRIPTS = distinct_scripts()


@pytest.fixture(scope="module")
def tiny_granite(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


def run_script(name, model, folder):
    """Checks what `EXPECTED` says, and returns the output."""
    ranks, pattern = EXPECTED.get(name, (1, ""))
    (folder / "example.py").write_text(SCRIPTS[name].replace(GRANITE, str(model)), encoding="utf-8")
    script = functools.partial(runpy.run_path, str(folder / "example.py"), run_name="__main__")
    result = as_one(run_processes([script] * ranks, as_ranks=ranks > 1, timeout=1200))
    assert result.returncode == 0, result.stderr
    assert re.search(pattern, result.stdout, re.DOTALL), result.stdout
    return result.stdout


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_runs(name, tiny_granite, tmp_path):
    run_script(name, tiny_granite, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if GRANITE in script])
def test_an_example_runs_on_the_trained_model(name, tmp_path):
    assert EXPECTED_OF_GRANITE.get(name, "") in run_script(name, GRANITE, tmp_path)


def test_every_expectation_has_its_script():
    assert {*EXPECTED, *EXPECTED_OF_GRANITE} <= set(SCRIPTS)


def test_the_chart_shows_each_case_that_has_a_peer():
    """If it does not, run `python -m benchmarks.chart`."""
    ratios = [
        f"{min([*case['peers'].values(), case.get('torch_us', 1e9)]) / case['us']:.2f}"
        for name in ("experts", "mla", "sparse", "kda", "sampling")
        for case in json.loads((ROOT / f"benchmarks/results/h100-{name}.json").read_text())["results"]
        if case["peers"]
    ]
    assert len(ratios) > 20
    assert re.findall(r">(\d\.\d\d)</text>", (ROOT / "docs/speed.svg").read_text(encoding="utf-8")) == ratios
