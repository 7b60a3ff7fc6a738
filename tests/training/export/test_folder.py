"""An export takes the place of an older one in one step, whatever goes wrong, and deletes nothing of the user's."""

import errno
import functools
import itertools
import os
import random
import shutil
import signal
import traceback

import pytest
import torch
import transformers

from ep_moe import export_pretrained
from tests.faults import at_each_file_operation, contents, fill_disk_at, flip, kill_at
from tests.processes import run_processes
from tests.tiny_models import byte_tokenizer, tiny_model
from tests.training.export.folders import assert_same_bits, stored
from tests.training.models import FIXTURES, weights_of

load = transformers.AutoModelForCausalLM.from_pretrained

TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}  # the second is saved in a subfolder


@functools.cache
def _model(name):
    """They differ in the number of files, in the config and in the tokenizer."""
    if name == "old":
        return tiny_model("qwen3_moe", num_hidden_layers=1), byte_tokenizer("{{ messages }}!")
    return tiny_model("granitemoe", num_hidden_layers=1 + (name == "new")), byte_tokenizer(TEMPLATES)


def _export(name, folder):
    model, tokenizer = _model(name)
    export_pretrained(model, folder, tokenizer=tokenizer)


def _visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


def _two_exports(root, new):
    for name in ("old", new):
        (root / name).mkdir()
        (root / name / "notes.txt").write_text("mine")
        _export(name, root / name)
    return contents(root / "old"), contents(root / new)


def _in_a_process(function, *args):
    (result,) = run_processes([functools.partial(function, *args)], as_ranks=False)
    assert result.returncode == 0, result.stderr


def _copy_at_each_operation(root, new):
    folder, copies, busy = shutil.copytree(root / "old", root / "out"), [], []

    def copy(needs_room):
        if not busy:
            busy.append(True)
            copies.append(shutil.copytree(folder, root / f"killed-{len(copies):03}", symlinks=True))
            busy.clear()

    at_each_file_operation(copy)
    _export(new, folder)


@pytest.mark.parametrize("new", ["new", pytest.param("with the same file names", marks=pytest.mark.slow)])
def test_at_every_moment_the_folder_holds_one_whole_model(tmp_path, new):
    both = _two_exports(tmp_path, new)
    _in_a_process(_copy_at_each_operation, tmp_path, new)
    folders = sorted(tmp_path.glob("killed-*"))
    held = [both.index(_visible(folder)) for folder in folders]
    assert held == sorted(held)
    switch = held.index(1)
    for name, folder in (("old", folders[switch - 1]), (new, folders[switch])):
        model, tokenizer = _model(name)
        assert_same_bits(weights_of(load(folder)), weights_of(model))
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tokenizer.chat_template
    for folder in [*folders[switch - 1 : switch + 1], *folders[5::12]]:
        _export("old", folder)
        assert contents(folder) == both[0]
        assert not any(path.is_symlink() for path in folder.rglob("*"))


def _flip_at(operation, folder, seed):
    """In a shard of the staged export, counting the operations that come while it has one."""
    numbers = itertools.count()

    def damage(needs_room):
        if (shards := sorted(folder.glob(".export.partial/new/*.safetensors"))) and next(numbers) == operation:
            file = random.Random(seed).choice(shards)
            flip(file, random.Random(seed).randrange(8 * file.stat().st_size))

    at_each_file_operation(damage)


def _fail_again_and_again(root, trials):
    """Each export starts from what the last one left."""
    torch.set_num_threads(1)  # their pool would not survive a fork
    both, folder, generator = _two_exports(root, "new"), root / "out", random.Random(0)
    shutil.copytree(root / "old", folder)
    held, outcomes = 0, set()
    for trial in range(trials):
        kind, fault = [
            ("kill", functools.partial(kill_at, generator.randrange(120))),
            ("full", functools.partial(fill_disk_at, generator.randrange(20))),
            ("short", functools.partial(fill_disk_at, generator.randrange(10), generator.randrange(20_000))),
            ("flip", functools.partial(_flip_at, generator.randrange(4), folder, trial)),
        ][trial % 4]
        if not (child := os.fork()):
            try:
                fault()
                _export(("new", "old")[held], folder)
                os._exit(0)
            except (OSError, ValueError) as error:
                os._exit(1 if kind != "full" or "the disk is full" in str(error) else 2)
            except BaseException:
                traceback.print_exc()
                os._exit(2)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        before, held = held, both.index(_visible(folder))
        assert code == -signal.SIGKILL or code == (held == before), (trial, kind, code)
        outcomes |= {kind} if code else set()
    assert outcomes == {"kill", "full", "short", "flip"}


@pytest.mark.parametrize("trials", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_seeded_kills_full_disks_and_flipped_bits(tmp_path, trials):
    _in_a_process(_fail_again_and_again, tmp_path, trials)


def test_a_second_export_at_the_same_time_is_refused(tmp_path):
    class Meanwhile:
        def save_pretrained(self, folder):
            with pytest.raises(OSError, match="another job is using"):
                _export("old", tmp_path)
            (folder / "tried").touch()

    export_pretrained(_model("new")[0], tmp_path, tokenizer=Meanwhile())
    assert (tmp_path / "tried").exists()
    assert_same_bits(weights_of(load(tmp_path)), weights_of(_model("new")[0]))


def test_the_users_files_stay(tmp_path):
    _export("old", tmp_path)
    (tmp_path / "ep_moe_export.json").unlink()  # so the tokenizer is the user's
    for name in ("README.md", "head.safetensors", "model-best.safetensors", "runs/log.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    ours = ("model-0", "model.safetensors.index.json", "config.json", "generation_config.json")
    theirs = {name: content for name, content in contents(tmp_path).items() if not name.startswith(ours)}
    export_pretrained(_model("new")[0], tmp_path)
    assert contents(tmp_path).items() >= theirs.items()
    assert len(list(tmp_path.glob("model-0*"))) == 3
    assert not list(tmp_path.glob("replaced-*"))

    export_pretrained(_model("new")[0], tmp_path, tokenizer=byte_tokenizer())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template is None
    assert set(contents(tmp_path).values()) >= set(theirs.values())


def test_version_1_says_what_an_export_wrote(tmp_path):
    shutil.copytree(FIXTURES / "export-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "vocab.json").write_text("edited")
    export_pretrained(_model("new")[0], tmp_path)
    assert not (tmp_path / "chat_template.jinja").exists()
    assert (tmp_path / "vocab.json").read_text() == "edited"


@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_a_model_that_no_export_wrote_is_set_aside(tmp_path, shard_size):
    _model("old")[0].save_pretrained(tmp_path, max_shard_size=shard_size)
    theirs = contents(tmp_path)
    for _ in range(2):
        _export("new", tmp_path)
    assert [contents(folder) for folder in tmp_path.glob("replaced-*")] == [theirs]
    assert_same_bits(weights_of(load(tmp_path)), weights_of(_model("new")[0]))


def test_a_folder_of_peft_adapters_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("mine")
    with pytest.raises(ValueError, match="PEFT adapters"):
        _export("new", tmp_path)
    assert contents(tmp_path) == {"adapter_config.json": b"mine"}


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    _export("old", tmp_path)
    older = contents(tmp_path)
    with pytest.raises(OSError, match="choose an empty folder"):
        _export("new", tmp_path)
    assert contents(tmp_path) == older
    assert torch.equal(stored(tmp_path)["lm_head.weight"], _model("old")[0].lm_head.weight)


def test_a_folder_of_links_keeps_what_they_lead_to(tmp_path):
    _export("old", tmp_path / "blobs")
    blobs = contents(tmp_path / "blobs")
    (tmp_path / "out").mkdir()
    for name in blobs:
        (tmp_path / "out" / name).symlink_to(f"../blobs/{name}")
    for folder in ("out", "clean"):
        _export("new", tmp_path / folder)
    assert (contents(tmp_path / "out"), contents(tmp_path / "blobs")) == (contents(tmp_path / "clean"), blobs)
