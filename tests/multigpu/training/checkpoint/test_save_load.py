"""Checkpoints across world sizes, and what becomes of broken ones."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ep_moe
from ep_moe import load_checkpoint, parallelize, save_checkpoint
from tests.marks import slow_on_cpu
from tests.multigpu.training.test_parallelize import STEPS_TOLERANCE
from tests.processes import CONTEXT
from tests.training.models import (
    FIXTURES,
    Net,
    adamw,
    assert_equal,
    assert_match,
    batch,
    fixture_layer,
    gathered,
    loss_of,
    moved,
    sgd,
    weights_of,
)


def _step(model, optimizer, device, step):
    """The same global batch of four at every world size."""
    shares = range(dist.get_rank(), 4, dist.get_world_size())
    optimizer.zero_grad()
    for share in shares:
        (loss_of(model, batch(share, step, device=device)) / len(shares)).backward()
    optimizer.step()
    ep_moe.update_balance(model)


def _everything(model, optimizer):
    state = {key: gathered(tensor) for key, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        state |= {f"{name} {key}": gathered(value) for key, value in optimizer.state.get(parameter, {}).items()}
    return state


def _start(seed, ep_size, experts, lora):
    model = parallelize(Net(experts, seed), ep_size=ep_size)
    model = ep_moe.add_lora(model, 2) if lora else model
    return model, adamw(model.parameters())


def _save(device, folder, ep_size, experts, lora):
    model, optimizer = _start(0, ep_size, experts, lora)
    _step(model, optimizer, device, 0)
    optimizer.param_groups[0]["lr"] = 0.02
    save_checkpoint(folder / "run", model, optimizer, extra={"step": 1}, frozen=not lora)
    saved = _everything(model, optimizer)
    _step(model, optimizer, device, 1)
    following = weights_of(model)
    if dist.get_rank() == 0:
        torch.save((saved, following), folder / "expected.pt")


def _resume(device, folder, ep_size, experts, lora):
    model, optimizer = _start(0 if lora else 1, ep_size, experts, lora)
    assert load_checkpoint(folder / "run", model, optimizer) == {"step": 1}
    saved, following = torch.load(folder / "expected.pt")
    assert_equal(_everything(model, optimizer), saved)
    before = weights_of(model)
    _step(model, optimizer, device, 1)
    assert_match(moved(before, weights_of(model)), moved(before, following), STEPS_TOLERANCE)


@pytest.mark.parametrize(
    ("saved_at", "loaded_at", "experts", "lora"),
    [
        ((2, 2), [(1, 1), (2, 2), (4, 2)], 4, False),
        slow_on_cpu((2, 2), [(2, 1), (4, 4)], 4, False),
        slow_on_cpu((4, 2), [(2, 2), (4, 1)], 6, False),
        slow_on_cpu((4, 2), [(1, 1), (4, 4)], 8, False),
        ((4, 2), [(2, 1), (4, 4)], 4, True),
    ],
)
def test_weights_moments_and_biases_move_between_layouts(run_ranks, tmp_path, saved_at, loaded_at, experts, lora):
    run_ranks(saved_at[0], _save, tmp_path, saved_at[1], experts, lora)
    for world, ep_size in loaded_at:
        run_ranks(world, _resume, tmp_path, ep_size, experts, lora)


def test_stock_tools_find_the_whole_models_keys(run_ranks, tmp_path):
    run_ranks(2, _save, tmp_path, 2, 4, False)
    dcp_to_torch_save(next(tmp_path.glob("run/state-*")), tmp_path / "whole.pt")
    stored, expected = torch.load(tmp_path / "whole.pt"), torch.load(tmp_path / "expected.pt")[0]
    assert_equal({key: stored[key] for key in Net().state_dict()}, {key: expected[key] for key in Net().state_dict()})


def _open_version_1(device):
    """Saved at ep_size 2, with expert e filled with e + 1."""
    model = parallelize(fixture_layer())
    optimizer = adamw(model.parameters())
    assert load_checkpoint(FIXTURES / "checkpoint-v1", model, optimizer) == {"step": 7}
    assert model.router.bias.tolist() == [0, 0.25, 0.5, 0.75]
    moments = optimizer.state[model.experts.down_proj]
    assert gathered(moments["exp_avg"])[:, 0, 0].tolist() == [-1, -2, -3, -4]
    assert moments["step"] == 1
    return model.experts.down_proj.to_local()[:, 0, 0].tolist()


def test_version_1_opens_and_each_rank_gets_its_own_experts(run_ranks):
    assert run_ranks(2, _open_version_1) == [[1, 2], [3, 4]]
    assert run_ranks(4, _open_version_1) == [[1], [2], [3], [4]]


def _save_until_killed(folder, syncs):
    """Dies instead of flushing a file once more."""
    real = os.fsync

    def fsync(descriptor, left=iter(range(syncs))):  # noqa: B008
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        real(descriptor)

    os.fsync = fsync
    save_checkpoint(folder, Net(seed=1), extra={"seed": 1})


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    save_checkpoint(tmp_path, Net(seed=0), extra={"seed": 0})
    seeds, process = [], None
    while process is None or process.exitcode:
        process = CONTEXT.Process(target=_save_until_killed, args=(tmp_path, len(seeds)))
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        model = Net(seed=2)
        seeds.append(load_checkpoint(tmp_path, model)["seed"])
        assert_equal(weights_of(model), weights_of(Net(seed=seeds[-1])))
    assert seeds == sorted(seeds)
    assert seeds.count(0) >= 3
    assert len(list(tmp_path.iterdir())) == 2


def _refused(device, folder, experts, optimizer_for, error, message):
    model = parallelize(Net(experts, seed=5))
    before = weights_of(model)
    with pytest.raises(error, match=message):
        load_checkpoint(folder, model, optimizer_for(model.parameters()))
    assert_equal(weights_of(model), before)


def _some(parameters):
    return adamw(list(parameters)[1:])


def test_a_broken_or_mismatched_checkpoint_is_refused_by_name(run_ranks, tmp_path):
    def refused(message, experts=4, optimizer_for=adamw, error=ValueError):
        run_ranks(2, _refused, tmp_path / "run", experts, optimizer_for, error, message)

    refused("holds no checkpoint", error=FileNotFoundError)
    run_ranks(2, _save, tmp_path, 2, 4, False)
    refused(r"blocks\.0\.moe\.router\.weight has shape \[4, 32\] .* but \[6, 32\]", experts=6)
    refused("the state of AdamW, not of SGD", optimizer_for=sgd)
    refused(r"has embed\.weight in its group 0", optimizer_for=_some)
    for file in sorted(tmp_path.glob("run/state-*/*")):
        content = file.read_bytes()
        file.write_bytes(content[:-1])
        refused(f"{file.name}' is truncated")
        file.unlink()
        refused(f"{file.name}' is missing", error=FileNotFoundError)
        file.write_bytes(content)
    manifest = tmp_path / "run/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    refused("format version 3")
    manifest.write_text("{")
    refused("checkpoint.json' is truncated")


def _bad_saves(device, folder):
    model, rank = parallelize(Net()), dist.get_rank()
    with pytest.raises(ValueError, match=r"path is .* on rank 1"):
        save_checkpoint(folder / str(rank), model)
    with pytest.raises(TypeError, match="only plain values and tensors"):
        save_checkpoint(folder, model, extra={"path": Path()} if rank else {})
    with pytest.raises(OSError, match="Not a directory"):
        save_checkpoint(Path(__file__) / "below", model)


def test_a_save_that_cannot_work_fails_on_every_rank(run_ranks, tmp_path):
    run_ranks(2, _bad_saves, tmp_path)
