"""The data of a run: dry runs, the token cache, mixtures and the Hub."""

import json
import signal

import pytest

from ep_moe.cli.train import run as run_module
from ep_moe.trainer import loop
from ep_moe.trainer.data.encoding import Encoder
from tests.cli.train.test_command import SENTENCES, data, model, series, train, write_sentences  # noqa: F401
from tests.cli.train.test_runs import refused, run, signal_in  # noqa: F401
from tests.faults import contents
from tests.stand_in_hub import NAME
from tests.tiny_models import byte_tokenizer, tiny_config
from tests.trainer.data.reading import TEMPLATE, write_jsonl

# ruff: noqa: F811 (fixtures)


def test_a_dry_run_marks_the_targets_and_needs_no_weights(train, run, tmp_path):
    tiny_config("granitemoe").save_pretrained(tmp_path / "bare")
    byte_tokenizer(TEMPLATE).save_pretrained(tmp_path / "bare")
    records = [{"instruction": "Why?", "output": "Só."}, {"prompt": "p" * 99, "completion": "c"}, {"text": "Tin."}]
    chats, held = write_jsonl(tmp_path / "a.jsonl", records), write_jsonl(tmp_path / "b.jsonl", [{"text": "ab"}])
    printed = train(tmp_path / "bare", chats, "--eval-data", held, "--dry-run", "--epochs", 8, "--ep-size", 2)
    assert "sample 1 of 2\nuser: Why?<end>assistant: ⟦Só.<end>⟧\n" in printed
    assert "sample 2 of 2\nT⟦in.<end>⟧\n" in printed
    assert printed.splitlines()[-4:] == [
        f"{chats}: 3 records (1 as text, 1 as prompt and completion, 1 as Alpaca), 1 skipped, 30 tokens, 9 targets",
        f"held-out {held}: 1 records (1 as text), 2 tokens, 2 targets",
        "chats past --seq-len: 0 cut at the end, 1 skipped for no target",
        "2 steps on 1 sequences, with 1 held out",
    ]
    assert not run.exists()


def test_a_restart_does_not_tokenize_and_a_dry_run_changes_nothing(train, model, data, run, tmp_path, monkeypatch):
    command = [model, data, "--steps", 2, "--eval-data", write_sentences(tmp_path / "held.jsonl", SENTENCES[:2])]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(run_module, "_build_backend", lambda *_: (_ for _ in ()).throw(MemoryError))
        train(*command)
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "encode")
        signal_in(patch, "step", 1, signal.SIGTERM)
        train(*command, fails=True)
    before = contents(run)
    assert "2 steps on" in train(*command, "--dry-run", "--seq-len", 20)
    assert contents(run) == before
    monkeypatch.delattr(Encoder, "encode")
    assert "the tokens come from" in train(*command)


def test_a_mixture_has_its_weights_and_resumes(train, refused, model, run, tmp_path, monkeypatch):
    few = write_jsonl(tmp_path / "few.jsonl", [{"input_ids": [token] * 49} for token in range(3)])
    many = write_jsonl(tmp_path / "many.jsonl", [{"input_ids": [token] * 49} for token in range(100, 140)])
    options, seen, real = ["--steps", 3, "--eval-fraction", 0], [], loop.model_losses

    def noting(*arguments, **inputs):
        seen.append(int(inputs["input_ids"][0, 0]))
        return real(*arguments, **inputs)

    monkeypatch.setattr(loop, "model_losses", noting)
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(model, f"{few},weight=3", f"{many},weight=1", *options, fails=True)
    refused("other weights", model, f"{few},weight=1", f"{many},weight=1", *options)
    refused("other weights", model, few, many, *options)
    printed = train(model, f"{few},weight=0.75", f"{many},weight=0.25", *options)
    assert f"{few}: 75.0% of the sequences, 3.00 passes" in printed
    assert sorted(token for token in seen if token < 100) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert len({token for token in seen if token >= 100}) == 3


def test_a_run_stays_at_its_commit_of_a_data_set(train, model, hub, run, tmp_path, monkeypatch):
    (repo := tmp_path / "repo").mkdir()
    write_sentences(repo / "train.jsonl")
    first = hub.push(repo)
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(model, NAME, "--steps", 2, fails=True)
    write_sentences(repo / "train.jsonl", SENTENCES[:9])
    hub.push(repo)
    hub.requests.clear()
    assert "resuming after step 1" in train(model, NAME, "--steps", 2)
    assert not hub.requests
    assert [pin["commit"] for pin in json.loads((run / "run.json").read_text())["data_sets"].values()] == [first]


def test_columns_that_are_not_read_are_named(train, model, tmp_path):
    byte_tokenizer(TEMPLATE).save_pretrained(tmp_path / "chat")
    alpaca = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "input": "", "output": "A", "text": "Q, A"}])
    dolly = write_jsonl(tmp_path / "b.jsonl", [{"instruction": "Q", "context": c, "response": "A"} for c in ("", "C")])
    printed = train(model, alpaca, f"{dolly},output=response", "--tokenizer", tmp_path / "chat", "--dry-run")
    assert f"{alpaca} is read as text, without its columns ['instruction', 'output']\n" in printed
    assert f"{dolly} is read as Alpaca, without its columns ['context']\n" in printed


def test_records_that_are_trained_on_are_not_held_out(train, model, tmp_path):
    def plan(*records, options=("--eval-fraction", 0.5)):
        path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [token] * 9} for token in records])
        return train(model, path, "--seq-len", 8, "--dry-run", *options)

    assert "on 10 sequences, with 10 held out" in (printed := plan(*range(20))) and "also in" not in printed
    assert "on 10 sequences, with 0 held out" in (printed := plan(*[7] * 20))
    assert "10 held-out pieces are also in the training data, and are not evaluated on" in printed
    held = write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [token] * 9} for token in (3, 4, 50)])
    printed = plan(*range(20), options=("--eval-data", held))
    assert "2 pieces of --eval-data are also in the training data" in printed and "with 3 held out" in printed
