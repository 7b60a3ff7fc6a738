"""Checkpoints that are damaged or crafted, and saves into a folder that holds other things, under both back ends."""

import functools
import hashlib
import io
import json
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from ep_moe import load_checkpoint, parallelize, save_checkpoint
from ep_moe._utils.files import locked_folder
from tests.faults import Touches, contents, fill_disk_at, flip, kill_at
from tests.multigpu.integrations.test_deepspeed import _engine, _step
from tests.processes import as_one, run_processes
from tests.training.models import FIXTURES, Net, adamw, assert_equal, fixture_layer, gathered, weights_of


def test_a_flipped_bit_is_refused_by_file_name_or_changes_nothing(tmp_path):
    save_checkpoint(tmp_path, Net(seed=0))
    files, rng, refused = sorted(path for path in tmp_path.rglob("*") if path.is_file()), random.Random(0), 0
    for file in files * 12:
        flip(file, bit := rng.randrange(8 * file.stat().st_size))
        model = Net(seed=1)
        try:
            load_checkpoint(tmp_path, model)
            assert file.suffix == ".json"  # where a space may become a tab
            assert_equal(weights_of(model), weights_of(Net(seed=0)))
        except (ValueError, FileNotFoundError) as error:
            refused += 1
            assert file.name in str(error)
            assert_equal(weights_of(model), weights_of(Net(seed=1)))
        flip(file, bit)
    assert refused > 50


def test_a_flipped_weight_in_version_1_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "checkpoint")
    (file,) = folder.glob("state-*/__1_0.distcp")
    flip(file, 8 * file.read_bytes().index(torch.full((4,), 3.0).numpy().tobytes()))
    with pytest.raises(ValueError, match=r"__1_0.distcp' is damaged"):
        load_checkpoint(folder, fixture_layer())


def _replace(file, content):
    """As a forger would, with sizes and checksums to match."""
    file.write_bytes(content)
    if (checksums := file.with_name("checksums.json")).exists():
        listing = json.loads(checksums.read_text())
        listing["sha256"][file.name] = hashlib.sha256(content).hexdigest()
        checksums.write_text(json.dumps(listing))
    if (manifest := file.parent.with_name("checkpoint.json")).exists():
        sizes = {path.name: path.stat().st_size for path in file.parent.iterdir()}
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"files": sizes}))


def _saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("place", [".metadata", "objects.pt", "tensor", "bytes"])
def test_nothing_in_a_checkpoint_runs(tmp_path, version, place):
    folder = shutil.copytree(FIXTURES / f"checkpoint-v{version}", tmp_path / "checkpoint")
    (state,) = folder.glob("state-*")
    code = Touches(tmp_path / "ran")
    if place in (".metadata", "objects.pt"):
        _replace(state / place, pickle.dumps(code) if place == ".metadata" else _saved(code))
    else:
        index = pickle.loads((state / ".metadata").read_bytes())
        key, part = next((key, part) for key, part in index.storage_data.items() if key.fqn == "router.bias")
        before = (state / part.relative_path).read_bytes()
        part.offset, part.length = len(before), len(_saved(code))
        _replace(state / part.relative_path, before + _saved(code))
        if place == "bytes":
            index.state_dict_metadata["router.bias"] = entry = BytesStorageMetadata()
            entry.size, index.storage_data[type(key)("router.bias")] = torch.Size([4]), part
        _replace(state / ".metadata", pickle.dumps(index))
    with pytest.raises(ValueError, match="is damaged"):
        load_checkpoint(folder, fixture_layer())
    assert not (tmp_path / "ran").exists()


def _open_version_2(device):
    model = parallelize(fixture_layer())
    optimizer = adamw(model.parameters())
    assert load_checkpoint(FIXTURES / "checkpoint-v2", model, optimizer) == {"step": 7}
    assert gathered(optimizer.state[model.experts.down_proj]["exp_avg"])[:, 0, 0].tolist() == [-1, -2, -3, -4]
    return model.experts.down_proj.to_local()[:, 0, 0].tolist()


def test_version_2_opens(run_ranks):
    assert run_ranks(2, _open_version_2) == [[1, 2], [3, 4]]


def _save(folder, fault):
    model = Net(seed=1)
    fault()
    save_checkpoint(folder, model)


def _most_states(folder, monkeypatch):
    """How many state folders there are at once during a save."""
    counts, real = [], torch.save
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda *a, **k: (real(*a, **k), counts.append(len([*folder.glob("state-*")]))))
        save_checkpoint(folder, Net(seed=2))
    return counts[-1]


@pytest.mark.parametrize("earlier", [0, 1])
def test_the_orphan_of_a_killed_save_goes_before_the_next_one_writes(tmp_path, monkeypatch, earlier):
    if earlier:
        save_checkpoint(tmp_path, Net())
    run_processes([functools.partial(_save, tmp_path, functools.partial(kill_at, 9))], as_ranks=False)
    assert len([*tmp_path.glob("state-*")]) == earlier + 1
    assert _most_states(tmp_path, monkeypatch) == earlier + 1
    assert len([*tmp_path.iterdir()]) == 2


def test_a_write_that_fails_midway_is_named_and_leaves_the_old_checkpoint(tmp_path):
    save_checkpoint(tmp_path, Net())
    before = contents(tmp_path)
    fault = functools.partial(fill_disk_at, 0, room=20_000)
    result = as_one(run_processes([functools.partial(_save, tmp_path, fault)], as_ranks=False))
    assert result.stderr.splitlines()[-1].endswith("File too large")
    assert contents(tmp_path) == before


def test_a_save_removes_only_what_saves_wrote(tmp_path):
    save_checkpoint(tmp_path, Net())
    (state,) = tmp_path.glob("state-*")
    copy = shutil.copytree(state, f"{state}-best")
    save_checkpoint(tmp_path, Net(seed=1))
    assert len([*tmp_path.glob("state-*")]) == 2 and not state.exists()
    with locked_folder(tmp_path), pytest.raises(OSError, match="another job"):
        save_checkpoint(tmp_path, Net())
    (tmp_path / "checkpoint.json").unlink()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"but no checkpoint\.json"):
        save_checkpoint(tmp_path, Net())
    assert contents(tmp_path) == before and copy


def _deepspeed(device, folder, stage, bf16):
    def on_first(action):
        dist.barrier()
        if dist.get_rank() == 0:
            action()
        dist.barrier()

    def refused(error, message):
        with pytest.raises(error, match=message):
            second.load_checkpoint(folder)
        assert_equal(weights_of(second), before)

    settings = {"bf16": {"enabled": bf16}}
    first, second = (_engine(Net(seed=seed), 2, stage, settings=settings, optimizer=adamw) for seed in (0, 1))
    before = weights_of(second)
    assert second.load_checkpoint(folder) == (None, None)
    for step in range(2):
        _step(first, device, step)
        first.save_checkpoint(folder, "last", client_state={"step": step})
    with pytest.raises(TypeError, match="client_state"):
        first.save_checkpoint(folder, "last", client_state={"code": Touches(folder / "ran")})
    assert sorted(path.name for path in folder.iterdir()) == ["last", "latest"]
    for file in sorted(folder.glob("last/*_states.pt"))[::3]:
        content = file.read_bytes()
        on_first(functools.partial(flip, file, 4 * len(content)))
        refused(ValueError, f"{file.name}' is damaged")
        on_first(functools.partial(_replace, file, _saved(Touches(folder / "ran"))))
        refused(ValueError, f"{file.name}' is damaged, or holds more")
        on_first(functools.partial(_replace, file, content))
    assert not (folder / "ran").exists()
    assert second.load_checkpoint(folder)[1]["step"] == 1
    assert_equal(weights_of(second), weights_of(first))


@pytest.mark.parametrize(("stage", "bf16"), [(0, True), (1, True), (2, False)])
def test_deepspeeds_checkpoints_are_checked_and_run_nothing(run_ranks, tmp_path, stage, bf16):
    pytest.importorskip("deepspeed")
    run_ranks(2, _deepspeed, tmp_path, stage, bf16)
