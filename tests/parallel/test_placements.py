"""What Placements accepts, how it measures balance, and its file."""

import json
from pathlib import Path

import pytest
import torch

from ep_moe.parallel.placement.table import Placements

VERSION_1 = Path(__file__).parent / "fixtures/placements-v1.json"
STORED = Placements(4, [[[0, 1, 2], [0, 3]], [[3, 1, 0], [2, 1]]])


def test_version_1_opens_and_is_what_save_writes(tmp_path):
    assert Placements.load(VERSION_1).layers == (((0, 1, 2), (0, 3)), ((3, 1, 0), (2, 1)))
    STORED.save(tmp_path / "new/plan.json")
    assert (tmp_path / "new/plan.json").read_text() == VERSION_1.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert Placements.load(tmp_path / "plan.json") == STORED


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(path):
        raise OSError("no space left")

    STORED.save(tmp_path / "plan.json")
    monkeypatch.setattr("ep_moe._utils.files.flush", full)
    with pytest.raises(OSError, match="no space"):
        Placements(1, [[[0]]]).save(tmp_path / "plan.json")
    assert [Placements.load(path) for path in tmp_path.iterdir()] == [STORED]


def changed(**fields):
    content = json.loads(VERSION_1.read_text()) | fields
    return json.dumps({name: value for name, value in content.items() if value is not None})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1.read_text()[:-9], "truncated or damaged"),
        ("[[0, 1]]", "is not an ep_moe placements file"),
        (changed(version=2), "format version 2, but this ep_moe reads 1"),
        (changed(layers=None), "lacks the field 'layers'"),
        (changed(num_experts=5), r"layers\[0\]: placement leaves out experts \[4\]"),
        (changed(num_experts="4"), "num_experts is '4'"),
    ],
    ids=["cut", "another file", "newer", "no layers", "left out", "text"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=rf"plan\.json'.*{message}"):
        Placements.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "layers is empty"),
        ([[[0], [1]], [[0], [0]]], r"layers\[1\]: placement leaves out experts \[1\]"),
        ([[[0, 1], [2]]], "is 2, expected 0 to 1"),
        ([[[0, 1], [-1]]], "is -1, expected 0 to 1"),
        ([[[0], [1]], [[0, 1]]], r"layers\[1\] lists 1 ranks, but layers\[0\] 2"),
        ([[0, 1]], r"layers\[0\]\[0\] is 0, expected a list"),
        ([[[0, 1.0]]], "holds 1.0"),
        ([[[0, True]]], "holds True"),
    ],
)
def test_bad_layers_are_refused(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Placements(2, layers)


def test_a_tensor_serves_as_layers():
    assert Placements(4, torch.arange(4).view(1, 2, 2)) == Placements(4, [[[0, 1], [2, 3]]])


def test_copies_share_an_experts_tokens():
    # The ranks get 4 + 1 + 1 and 4 + 10 tokens.
    assert STORED.imbalance(torch.tensor([[8, 1, 1, 10], [0, 0, 0, 0]])).tolist() == [1.4, 1]
    assert Placements(2, [[[0, 1], []]]).imbalance([[3, 5]]).tolist() == [2]


def test_save_replaces_only_placements(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    with pytest.raises(FileExistsError, match=r"config\.json' exists"):
        STORED.save(tmp_path / "config.json")
    assert (tmp_path / "config.json").read_text() == '{"model_type": "mixtral"}'
