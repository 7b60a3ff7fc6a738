"""The Python examples in the README and the manual run as they are printed."""

import functools
import re
import runpy

import pytest

from tests.cli.commands import ROOT
from tests.processes import as_one, run_processes


@pytest.mark.parametrize(
    ("page", "ranks", "printed"),
    [
        ("README.md", 1, ""),
        ("docs/layers.md", 1, ""),
        ("docs/kernels.md", 1, ""),
        ("docs/sampling.md", 1, ""),
        ("docs/attention.md", 1, ""),
        ("docs/distributed.md", 2, "[4, 5, 6, 7]"),
        ("docs/training.md", 2, "{'step': 3}"),
        pytest.param("docs/transformers.md", 1, "Paris", marks=pytest.mark.slow),
    ],
)
def test_examples(tmp_path, page, ranks, printed):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    (tmp_path / "example.py").write_text("\n".join(examples), encoding="utf-8")
    script = functools.partial(runpy.run_path, str(tmp_path / "example.py"), run_name="__main__")
    result = as_one(run_processes([script] * ranks, as_ranks=ranks > 1))
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout
