import json

import pytest
from typer.testing import CliRunner

from ep_moe.cli.main import app
from tests.cli.commands import on_ranks

SMALL = ["bench", "dispatch", "--shape", "520,16,4", "--tokens", "33"]


@pytest.mark.parametrize("shape", ["64,8", "64,8,9", "64,0,1"])
def test_a_bad_shape_is_named(shape):
    result = CliRunner().invoke(app, ["bench", "dispatch", "--shape", shape])
    assert result.exit_code == 2
    assert shape in result.output


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "peers", "said"), [(1, "1", "of copy"), (2, "1", "peer memory"), (2, "0", "is 0")])
def test_it_checks_and_stores_its_figures(tmp_path, monkeypatch, ranks, peers, said):
    monkeypatch.setenv("EP_MOE_PEER_MEMORY", peers)
    result = on_ranks(ranks, *SMALL, "--json", tmp_path / "out.json")
    assert result.returncode == 0, result.stderr
    assert said in result.stdout
    entries = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [entry["dtype"] for entry in entries] == ["fp8", "bf16"]
    assert all(entry["combine_us"] > 0 for entry in entries)
