"""The Python examples in the README and the manual run as they are printed."""

import re
import runpy
import sys

import pytest

from tests.cli.commands import ROOT, TORCHRUN, finish, start
from tests.multigpu.conftest import CONTEXT

TWO_RANKS = [*TORCHRUN, "--nproc-per-node", 2]


@pytest.mark.parametrize(
    ("page", "launcher", "printed"),
    [
        ("README.md", [], ""),
        ("docs/layers.md", [], ""),
        ("docs/kernels.md", [], ""),
        ("docs/sampling.md", [], ""),
        ("docs/attention.md", [], ""),
        ("docs/distributed.md", TWO_RANKS, "[4, 5, 6, 7]"),
        ("docs/training.md", TWO_RANKS, "{'step': 3}"),
        pytest.param("docs/transformers.md", [], "Paris", marks=pytest.mark.slow),
    ],
)
def test_examples(tmp_path, page, launcher, printed):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    (tmp_path / "example.py").write_text("\n".join(examples), encoding="utf-8")
    if not printed:  # forking spares the imports
        process = CONTEXT.Process(target=runpy.run_path, args=(str(tmp_path / "example.py"),))
        process.start()
        process.join()
        assert process.exitcode == 0
        return
    result = finish(start([sys.executable, *launcher, tmp_path / "example.py"], PYTHONPATH=str(ROOT)))
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout
