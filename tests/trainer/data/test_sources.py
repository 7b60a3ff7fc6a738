"""From what the user names to files: settings, patterns, folders, saved data sets and the Hub."""

import datasets
import pytest

from ep_moe.trainer.data.sources import locate, parse_source
from tests.stand_in_hub import NAME
from tests.trainer.data.reading import read, texts_of, write_jsonl

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train_sft, path: "en/part-*"}
  - {split: test, path: "en/held.jsonl"}
- config_name: de
  data_files: "de/*"
---
"""


def fill(folder, *names, card=None):
    """Each file holds its own name."""
    for name in names:
        write_jsonl(folder / name, [{"text": name}])
    if card:
        (folder / "README.md").write_text(card)
    return folder


@pytest.fixture
def found(tmp_path):
    return lambda name: [text.removeprefix("{").removesuffix("<end>}") for text in texts_of(read(tmp_path, name))]


def test_a_pattern_and_a_name_that_looks_like_one(tmp_path, found):
    fill(tmp_path, "b.jsonl", "a.jsonl", "[a],text=b.json")
    assert found(tmp_path / "*.jsonl") == ["a.jsonl", "b.jsonl"]
    assert found(tmp_path / "[a],text=b.json") == found(f"{tmp_path}/[a],text=b.json,weight=2") == ["[a],text=b.json"]


def test_a_saved_data_set(tmp_path, found):
    rows = datasets.Dataset.from_dict({"text": ["NA", "007", "c", "d"]})
    rows.select([3, 1, 0]).save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=rows.select([0]), test=rows.select([1])).save_to_disk(tmp_path / "both")
    assert found(tmp_path / "one") == ["d", "007", "NA"]
    assert (found(tmp_path / "both"), found(f"{tmp_path}/both,split=test")) == (["NA"], ["007"])
    with pytest.raises(ValueError, match="has no splits"):
        found(f"{tmp_path}/one,split=test")


def test_a_folder_has_the_splits_that_datasets_gives_it(tmp_path, found):
    assert found(fill(tmp_path / "[flat]", "b.jsonl", "a.jsonl", ".hidden/c.jsonl")) == ["a.jsonl", "b.jsonl"]
    split = fill(tmp_path / "split", "train.jsonl", "test.jsonl")
    assert (found(split), found(f"{split},split=test")) == (["train.jsonl"], ["test.jsonl"])


@pytest.mark.parametrize(
    ("names", "card", "settings", "message"),
    [
        (["train.jsonl", "more.jsonl"], None, "", "more.jsonl would be left out"),
        (["train.jsonl", "more.jsonl"], "My notes", "", "more.jsonl would be left out"),
        (["a.jsonl", "b.jsonl", "c.csv"], None, "", "c.csv would be left out"),
        (["a.jsonl"], None, ",split=test", "has no split 'test', only train"),
        (["a.jsonl"], None, ",subset=en", "'en' not found"),
        (["a.jsonl"], None, ",revision=main", "has no revision"),
        (["data.py"], None, "", "its loading script is not run"),
        (["a.jsonl"], '---\nconfigs:\n- {config_name: default, data_files: "OUTSIDE"}\n---\n', "", "none of its data"),
    ],
)
def test_a_folder_that_is_unclear_is_refused(tmp_path, found, names, card, settings, message):
    card = card and card.replace("OUTSIDE", str(write_jsonl(tmp_path / "private.jsonl", [{"text": "a"}])))
    with pytest.raises(ValueError, match=message):
        found(f"{fill(tmp_path / 'data', *names, card=card)}{settings}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jsonl,wieght=2", "has the setting 'wieght'"),
        ("a.jsonl,weight=0", "expected a number above 0"),
        ("a.jsonl,weight=nan", "expected a number above 0"),
        ("a.jsonl,weight=0,5", "has the weight '0,5'"),
        ("a.jsonl,text=a,text=b", "one value for 'text'"),
        ("a.jsonl,split=test", "has no split"),
        ("no-folder/a.jsonl", "a.jsonl does not exist"),
        ("tests/absent", "absent does not exist"),
        ("absent-*.jsonl", "does not exist"),
        ("some/body", "does not exist here, and cannot be fetched"),
    ],
)
def test_a_mistake_is_named(hub, found, text, message, monkeypatch, tmp_path):
    monkeypatch.chdir(fill(tmp_path, "a.jsonl", "tests/a.jsonl"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        found(text)


def test_the_hub_gives_only_the_chosen_split_and_runs_no_code(hub, tmp_path, found):
    folder = fill(tmp_path / "repo", "en/part-1.jsonl", "en/part-0.jsonl", "en/held.jsonl", "de/a.jsonl", card=CARD)
    for script in ("model.py", "data.py"):
        (folder / script).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hub.push(folder)
    assert found(f"{NAME},subset=en,split=train_sft") == ["en/part-0.jsonl", "en/part-1.jsonl"]
    assert set(hub.requests) == {(hub.head, name) for name in ("README.md", "en/part-0.jsonl", "en/part-1.jsonl")}
    assert found(f"hf://datasets/{NAME},subset=de") == ["de/a.jsonl"]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match=r"\['en', 'de'\].*subset=NAME"):
        found(NAME)
    with pytest.raises(ValueError, match="has no split 'train', only train_sft, test"):
        found(f"{NAME},subset=en")


def test_the_hub_is_read_at_one_commit(hub, tmp_path, found):
    first = hub.push(fill(tmp_path / "first", "a.jsonl", "b.jsonl"))
    hub.after_download = lambda filename: hub.push(fill(tmp_path / "second", "c.jsonl"))
    (source,) = locate([parse_source(NAME)], {}, None)
    assert source.pin == {"commit": first, "files": ["a.jsonl", "b.jsonl"]}
    assert (found(NAME), found(f"{NAME},revision={first}")) == (["c.jsonl"], ["a.jsonl", "b.jsonl"])
    hub.stop()
    assert locate([parse_source(NAME)], {source.hub_key: source.pin}, None) == [source]


def test_a_failed_download_is_named(hub, tmp_path, found):
    hub.push(fill(tmp_path / "repo", "a.jsonl", "b.jsonl"))
    hub.failing["b.jsonl"] = 403
    with pytest.raises(ValueError, match=r"cannot download b.jsonl of the data set .*403"):
        found(NAME)


def test_a_file_that_fits_two_patterns_of_a_split_is_read_once(tmp_path, found):
    assert found(fill(tmp_path / "data", "train_2024_train.jsonl")) == ["train_2024_train.jsonl"]


def test_links_in_a_folder_are_followed_and_a_broken_one_is_named(tmp_path, found):
    folder = fill(tmp_path / "data", "a.jsonl")
    (folder / "more").symlink_to(fill(tmp_path / "elsewhere", "b.jsonl"))
    (folder / "more/back").symlink_to(folder)
    assert found(folder) == ["a.jsonl", "b.jsonl"]
    (folder / "c.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises((ValueError, FileNotFoundError), match=r"c\.jsonl"):
        found(folder)
