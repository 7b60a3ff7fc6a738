"""Downloads come from one commit, and say why they fail."""

import functools
import json
import socket

import pytest
import torch.distributed as dist
from huggingface_hub import constants, snapshot_download

from ep_moe.hf import hub as ours
from ep_moe.parallel import init_distributed
from tests.processes import run_processes
from tests.stand_in_hub import NAME, connect

SHARDS = ["one.safetensors", "two.safetensors"]


@pytest.fixture
def push(hub, tmp_path):
    def push(text, shards=SHARDS):
        (folder := tmp_path / text).mkdir()
        for filename in ("config.json", "chat_template.jinja", *shards):
            (folder / filename).write_text(f"{text} {filename}")
        (folder / ours.INDEX).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
        return hub.push(folder)

    return push


def _versions(revision=None):
    return [path.read_text().split()[0] for path in ours.weight_files(NAME, revision=revision)]


def test_a_push_during_a_download_does_not_mix_commits(hub, push):
    push("old")
    hub.after_download = lambda filename: filename == SHARDS[0] and push("new")
    assert _versions() == ["old", "old"]
    hub.after_download = lambda filename: None
    assert _versions() == ["new", "new"]


@pytest.mark.parametrize("filename", [ours.SINGLE_FILE, ours.INDEX, SHARDS[1]])
@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_download_gives_the_hubs_error(hub, push, filename, status):
    push("old")
    hub.failing[filename] = status
    with pytest.raises(OSError, match=f"{filename} could not be downloaded: .*{status}"):
        _versions()


def test_a_shard_that_the_hub_lacks_is_named(push):
    push("old", SHARDS[:1])
    with pytest.raises(FileNotFoundError, match=f"lacks {SHARDS[1]}"):
        _versions()


def test_a_failed_download_of_the_chat_template_is_not_taken_for_its_absence(hub, push):
    push("old")
    hub.failing["chat_template.jinja"] = 429
    with pytest.raises(OSError, match=r"chat_template\.jinja could not be downloaded: .*429"):
        ours.pin_revision(NAME, None, None)


def test_a_mirrors_plain_404_is_a_file_that_the_model_lacks(hub, push):
    push("old")
    hub.failing = {ours.SINGLE_FILE: 404, "generation_config.json": 404}
    assert _versions(ours.pin_revision(NAME, None, None)) == ["old", "old"]


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("stand-in/other", None, "Repository Not Found"),
        (NAME, "no-branch", "Revision Not Found"),
        ("/no/such/folder", None, "neither a folder nor the name"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(push, name, revision, message):
    push("old")
    with pytest.raises(OSError, match=message):
        ours.pin_revision(name, revision, None)


def test_a_tokenizer_alone_has_a_commit_too(hub, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    commit = hub.push(tmp_path)
    assert ours.pin_revision(NAME, None, None) == commit


def test_a_pinned_model_in_the_cache_needs_no_request(hub, push, tmp_path):
    commit = push("old")
    assert _versions(ours.pin_revision(NAME, None, None)) == ["old", "old"]
    push("new")
    hub.requests.clear()
    assert _versions(ours.pin_revision(NAME, commit, None)) == ["old", "old"]
    assert ours.pin_revision(tmp_path, None, None) is None
    assert hub.requests == []


@pytest.mark.parametrize("offline_mode", [False, True])
@pytest.mark.parametrize("download", [_versions, functools.partial(snapshot_download, NAME)], ids=["ours", "hf"])
def test_without_a_connection_the_cache_serves(hub, push, monkeypatch, download, offline_mode):
    commit = push("old")
    download()
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
    assert ours.pin_revision(NAME, None, None) == commit
    assert _versions(commit) == ["old", "old"]
    with pytest.raises(OSError, match="offline" if offline_mode else "refused"):
        ours.pin_revision("stand-in/other", None, None)


def _pin_on_a_rank(url, cache, host, names):
    connect(url, cache)
    socket.gethostname = lambda: host
    init_distributed("cpu")
    for name in names:
        try:
            print(_versions(ours.pin_revision(name, None, dist.group.WORLD)))
        except (OSError, ValueError) as error:
            print(error)


def test_ranks_on_two_hosts_read_one_commit_and_fail_together(hub, push, tmp_path):
    push("old")
    unpushed = ["new"]
    hub.after_download = lambda filename: unpushed and push(unpushed.pop())
    ranks = [("a", NAME, NAME), ("a", NAME, "stand-in/other"), ("b", str(tmp_path), NAME)]
    calls = [
        functools.partial(_pin_on_a_rank, hub.url, f"{hub.cache}/{host}", host, [NAME, "stand-in/other", *last])
        for host, *last in ranks
    ]
    outputs = [result.stdout.splitlines() for result in run_processes(calls)]
    for versions, unknown, mixed, different in outputs:
        assert versions == outputs[0][0] and versions in ("['old', 'old']", "['new', 'new']")
        assert "Repository Not Found" in unknown
        assert f"'{NAME}' is not a folder, though rank 2 reads one" in mixed
        assert different.endswith(f"'{NAME}' at 'main' on rank 0 but 'stand-in/other' at 'main' on rank 1")
    assert hub.requests.count(("main", "config.json")) == 4  # a HEAD and a GET for each host
