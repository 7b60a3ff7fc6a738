"""ShareGPT, Alpaca and token ids."""

import json

import pytest

from tests.trainer.data.reading import chunks_of, read, texts_of, write_jsonl

FUNCTION = {"name": "f", "parameters": {}}
PLAIN = "user: Q<end>assistant: {A<end>}"


def turns(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


QA = turns(("human", "Q"), ("gpt", "A"))


@pytest.fixture
def corpus(tmp_path):
    return lambda *records, **options: read(tmp_path, write_jsonl(tmp_path / "a.jsonl", records), **options)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"conversations": QA, "id": "x", "system": "", "tools": ""}, PLAIN),
        ({"messages": QA}, PLAIN),
        ({"conversations": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}, PLAIN),
        ({"conversations": QA, "system": "S"}, "system: S<end>" + PLAIN),
        ({"conversations": turns(("system", "S")) + QA, "system": "S"}, "system: S<end>" + PLAIN),
        (
            {"conversations": [QA[0] | {"weight": None}, QA[1] | {"weight": 0.0}, *QA]},
            "user: Q<end>assistant: A<end>" + PLAIN,
        ),
        (
            {
                "conversations": [
                    QA[0],
                    *turns(("function_call", '{"name": "f", "arguments": {"n": 1}}'), ("observation", "R")),
                    QA[1],
                ],
                "tools": json.dumps([FUNCTION]),
            },
            json.dumps([{"type": "function", "function": FUNCTION}])
            + 'user: Q<end>assistant: {f{"n": 1}<end>}tool: R<end>assistant: {A<end>}',
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, PLAIN),
        ({"instruction": "", "input": "Q", "output": "A", "history": None}, PLAIN),
        ({"instruction": "Q", "input": "I", "output": "A"}, "user: Q\n\nI<end>assistant: {A<end>}"),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]}, "system: S<end>" + PLAIN * 2),
        ({"instruction": "Q", "output": "A", "text": "Q, A", "input_ids": [1, 2]}, "{Q, A<end>}"),
    ],
)
def test_what_is_learnt(corpus, record, expected):
    assert texts_of(corpus(record)) == [expected]


def test_naming_a_column_chooses_the_form(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A", "text": "Q, A", "role": "S"}])
    assert texts_of(read(tmp_path, f"{path},output=output,system=role")) == ["system: S<end>" + PLAIN]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [[5, 6, 7, 8], [8, 9, 0]]),
        ({"labels": [-100, 6, 7, 8, 9, -100]}, [[~5, 6, 7, 8], [8, 9, ~0]]),
        ({"labels": [-100, -100, 7, 8, 9, 0]}, [[~5, ~6, 7, 8]]),  # cut, since the rest would lack its prompt
        ({"attention_mask": [0, 1, 1, 1, 0, 0], "position_ids": [1, 0, 1, 2, 1, 1]}, [[6, 7, 8]]),
        (
            {"completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [True, True, False, True, 1, 1]},
            [[~5, ~6, ~7, 8]],
        ),
    ],
)
def test_token_ids_are_taken_as_they_are(corpus, fields, expected):
    assert chunks_of(corpus({"input_ids": [5, 6, 7, 8, 9, 0]} | fields, seq_len=3)) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Q", "answer": "A"}, r"it has \['answer', 'question'\]: name other columns"),
        ({"conversations": QA, "input_ids": [1, 2]}, "expected an object with one of"),
        ({"conversations": turns(("human", "Q"), ("Bob", "A"))}, "turn 2 is from 'Bob'"),
        ({"conversations": [QA[0], QA[1] | {"loss": False}]}, 'message 2 has "loss"'),
        ({"conversations": turns(("system", "S")) + QA, "system": "T"}, '"system" differs'),
        ({"conversations": QA, "images": ["a.png"]}, "only text"),
        ({"conversations": QA, "kto_tag": False}, '"kto_tag" is false'),
        ({"messages": QA, "label": False}, '"label" is false'),
        ({"instruction": "Q", "output": 4}, '"output" is 4, expected a string'),
        ({"instruction": "Q", "output": "A", "history": ["Q", "A"]}, '"history" is'),
        ({"input_ids": [1, 2.0]}, '"input_ids" holds 2.0'),
        ({"input_ids": [1, -100]}, '"input_ids" holds -100'),
        ({"input_ids": [[1, 2]]}, r'"input_ids" holds \[1, 2\]'),
        ({"input_ids": [1, 99999]}, '"input_ids" has id 99999, but the model\'s vocab_size'),
        ({"input_ids": [1, 2], "labels": 1}, '"labels" is 1, expected a list'),
        ({"input_ids": [1, 2], "label_ids": [-100, 2]}, "DATA,labels=label_ids"),
        ({"input_ids": [1, 2], "labels": [2]}, '"labels" has 1 values'),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "must not be shifted"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "padding only at the ends"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "several packed documents"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}, "several packed documents"),
    ],
)
def test_a_bad_record_is_named(corpus, record, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{message}"):
        corpus({"text": "a"}, record)


def test_alpaca_needs_a_chat_template(corpus):
    with pytest.raises(ValueError, match="no chat template, which Alpaca records need"):
        corpus({"instruction": "Q", "output": "A"}, template=None)


def test_a_named_column_is_applied_or_refused(tmp_path):
    alpaca = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A", "text": "Q, A", "more": "M"}])
    assert texts_of(read(tmp_path, f"{alpaca},input=more")) == ["user: Q\n\nM<end>assistant: {A<end>}"]
    assert texts_of(read(tmp_path, f"{alpaca},system=more")) == ["system: M<end>" + PLAIN]
    ids = write_jsonl(tmp_path / "b.jsonl", [{"text": "abc", "input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    assert chunks_of(read(tmp_path, f"{ids},labels=labels")) == [[~5, ~6, 7]]
    with pytest.raises(ValueError, match="prompt, completion, input, but no form of record reads them together"):
        read(tmp_path, f"{alpaca},prompt=instruction,completion=output,input=more")
    chat = write_jsonl(tmp_path / "c.jsonl", [{"conversations": QA, "past": [["Q", "A"]]}])
    with pytest.raises(ValueError, match='naming history needs a record with "instruction" and "output"'):
        read(tmp_path, f"{chat},history=past")


def test_a_prompt_of_messages_in_a_table_is_not_learnt_as_json(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt,completion\n"[{""role"": ""user"", ""content"": ""Q""}]",A\n')
    with pytest.raises(ValueError, match=r"line 2: .*must both be strings, or both be lists"):
        read(tmp_path, path)
