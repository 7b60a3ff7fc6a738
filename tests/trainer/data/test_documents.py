"""Each file format gives the tokens of the same records as JSONL, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
import pytest

from ep_moe._utils import lines
from ep_moe.trainer.data import json_values
from tests.trainer.data.reading import read, texts_of, write_jsonl

# What a reader that guesses types would change.
TEXTS = ["NA", "null", "007", "1.50", "1e3", "TRUE", "2024-01-02", " both ends ", 'a "b", c;\td', "two\n\nlines", "é😀"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
EXPECTED = [f"{{{text}<end>}}" for text in TEXTS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode()


def arrow_file(write, records=RECORDS, **options):
    write(pyarrow.Table.from_pylist(records), file := io.BytesIO(), **options)
    return file.getvalue()


ROWS = [("id", "text"), *enumerate(TEXTS)]
FILES = {
    "compact.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=4, ensure_ascii=False).encode(),
    "windows.json": json.dumps(RECORDS, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "joined.json": (json.dumps(RECORDS[:3]) + "\n[]\n" + json.dumps(RECORDS[3:])).encode(),
    "from-jq.txt": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a.jsonl.gz": gzip.compress(JSONL),
    "two-members.jsonl": gzip.compress(JSONL[:50]) + gzip.compress(JSONL[50:]),
    "a.json.bz2": bz2.compress(json.dumps(RECORDS).encode()),
    "a.jsonl.xz": lzma.compress(JSONL),
    "a.jsonl.zst": pyarrow.compress(JSONL[:50], "zstd", True) + pyarrow.compress(JSONL[50:], "zstd", True),
    "a.csv": table(ROWS),
    "a.csv.gz": gzip.compress(table(ROWS)),
    "a.tsv": table(ROWS, delimiter="\t"),
    "bars.csv": table(ROWS, delimiter="|", quoting=csv.QUOTE_ALL),
    "excel.csv": b"\xef\xbb\xbf" + table([("", ""), ("ID", "Text"), *ROWS[1:], ("", ""), ()], delimiter=";"),
    "hinted.csv": b"sep=;\n" + table([("id ", "text "), *ROWS[1:]], delimiter=";"),
    "spaced.csv": b"id, text\n" + b"".join(b"0, " + table([[text]], quoting=csv.QUOTE_ALL) for text in TEXTS),
    "joined.csv": table(ROWS[:4]) + table(ROWS[:1] + ROWS[4:]),
    "one-column.txt": table([row[1:] for row in ROWS]),
    "a.parquet": arrow_file(pyarrow.parquet.write_table, row_group_size=4),
    "parquet-by-content": arrow_file(pyarrow.parquet.write_table, compression="zstd"),
    "a.feather": arrow_file(pyarrow.feather.write_feather),
}


def texts(tmp_path, name, content, settings=""):
    (tmp_path / name).write_bytes(content)
    return texts_of(read(tmp_path, f"{tmp_path / name}{settings}"))


@pytest.mark.parametrize("name", FILES)
def test_text_stays_text(tmp_path, name):
    assert texts(tmp_path, name, FILES[name]) == EXPECTED
    assert read(tmp_path, tmp_path / name).digest == read(tmp_path, write_jsonl(tmp_path / "clean", RECORDS)).digest


def test_compressed_prose_is_one_text(tmp_path):
    assert texts(tmp_path, "book.txt.gz", gzip.compress(b"One.\r\nTwo.\r\n")) == ["{One.\nTwo.<end>}"]


def test_only_arrows_formats_need_the_extra(tmp_path, monkeypatch):
    for module in ("datasets", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    for name in ("a.jsonl.gz", "indented.json", "a.csv"):
        assert texts(tmp_path, name, FILES[name]) == EXPECTED
    for name in ("a.parquet", "a.jsonl.zst"):
        with pytest.raises(ValueError, match=f"{name} needs pyarrow: install ep-moe with its `datasets` extra"):
            texts(tmp_path, name, FILES[name])


def test_named_columns(tmp_path):
    content = table([("text", "Frage, kurz", "no"), ("unused", "Why?", "007")], delimiter=";")
    assert texts(tmp_path, "a", content, ",text=no") == ["{007<end>}"]
    assert texts(tmp_path, "a", content, ",prompt=Frage, kurz,completion=no") == ["Why?{007<end>}"]
    assert texts(tmp_path, "a", content, ",instruction=no,output=text") == ["user: 007<end>assistant: {unused<end>}"]


def test_cells_hold_lists_as_json(tmp_path):
    asked, answered = [{"role": "user", "content": "NA"}], [{"role": "assistant", "content": "007"}]
    for record in ({"messages": asked + answered}, {"prompt": asked, "completion": answered}):
        content = table([record, map(json.dumps, record.values())])
        assert texts(tmp_path, "a.csv", content) == ["user: NA<end>assistant: {007<end>}"]
        with pytest.raises(ValueError, match=r"line 2: .* is a string that is not JSON"):
            texts(tmp_path, "a.csv", table([record, record.values()]))  # Python's spelling, as pandas writes it


def calling(*arguments):
    calls = [[{"type": "function", "function": {"name": "f", "arguments": own}}] for own in arguments]
    return [{"messages": [{"role": "user", "content": "u"}, {"role": "assistant", "tool_calls": c}]} for c in calls]


def called(*arguments):
    return [f"user: u<end>assistant: {{f{json.dumps(own)}<end>}}" for own in arguments]


def test_arguments_in_json_keep_their_keys_and_types(tmp_path):
    arguments = [{"n": 1, "day": "2024-01-02"}, {"day": "2024-01-02T03:04:05", "n": 2.5}, {"other": None}, {"n": 2**70}]
    assert texts(tmp_path, "a.json", json.dumps(calling(*arguments)).encode()) == called(*arguments)


def test_arguments_in_parquet_lose_the_keys_of_other_rows(tmp_path):
    arguments = [{"city": "Bern"}, {"n": 1, "at": {"x": [1, None]}}, {"at": {"y": "007"}}]
    content = arrow_file(pyarrow.parquet.write_table, calling(*arguments))
    assert texts(tmp_path, "a.parquet", content) == called(*arguments)


def test_the_json_type_of_datasets_is_decoded(tmp_path):
    arguments = [{"n": 1, "day": "2024-01-02"}, {"n": 2.5, "other": None}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    data = datasets.Dataset.from_list(calling(*arguments), features=features)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        assert texts_of(read(tmp_path, tmp_path / name)) == called(*arguments)


def test_a_date_that_arrow_made_a_timestamp_is_refused_only_where_it_would_be_learnt(tmp_path):
    def through_arrow(records):
        pyarrow.parquet.write_table(pyarrow.json.read_json(write_jsonl(tmp_path / "a", records)), tmp_path / "b")
        return texts_of(read(tmp_path, tmp_path / "b"))

    assert through_arrow([calling({"n": 1})[0] | {"created": "2024-01-02"}]) == called({"n": 1})
    with pytest.raises(ValueError, match="row 1: a tool or a call holds the datetime 2024-01-02"):
        through_arrow(calling({"day": "2024-01-02"}))
    with pytest.raises(ValueError, match=r'row 1: "text" is datetime.* expected a string'):
        through_arrow([{"text": "2024-01-02"}])


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", b"id,body\n1,a\n", "", r"has \['id', 'body'\].* DATA,text=COLUMN"),
        ("a.csv", b"id,body\n1,a\n", ",text=bdy", 'expected the column "bdy"'),
        ("a.csv", b"My reviews\nid,text\n1,a\n", "", "put the header first"),
        ("a.csv", b'text\n"a\nb"\nWell, no\n', "", "line 4: the row has 2 cells, but the header has 1"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "", "line 3: unexpected end of data"),
        ("a.tsv", b'id\ttext\n1\t"No" she said\n', "", "line 2: .* double its own quotes"),
        ("a.tsv", b'id\ttext\n1\ta\n2\t"So\n3\tb\n4\tsix feet 2"\n', "", "line 3: a quote joins 3 lines"),
        ("a.tsv", b'text\n"So\nsix feet 2"\n', "", "line 2: a quote joins 2 lines"),
        ("a.csv", b"prompt,completion,label\na,b,1\nc,d,0\n", "", 'line 3: "label" is 0'),
        ("a.jsonl", b'{"prompt": "a", "completion": "b", "label": 0}', "", 'line 1: "label" is 0'),
        ("a.csv", b"text,Text\na,b\n", "", 'two columns are named "text"'),
        ("a.csv", b"prompt,completion,label\na,b,True\nc,d,False\n", "", 'line 3: "label" is false'),
        ("a.csv", b"text\n", "", "is empty"),
        ("a.csv", "text\né\n".encode("cp1252"), "", "line 2: not UTF-8"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 5}]', "", 'record 2 on line 3: "text" is 5'),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "", "line 3: not JSON: expected ',' or ']'"),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n b}]', "", "line 4: not JSON"),
        ("a.json", b'[{"text": "a"}', "", "found the end of the file"),
        ("a.json", b'[{"text": "a"},', "", "line 1: not JSON"),
        ("a.json", b'["a", "b"]', "", "record 1 on line 1: .* but it is 'a'"),
        ("a.json", b'[{"text": "\\ud800"}]', "", "surrogate"),
        ("a.jsonl", b'{"body": "a"}', ",text=bdy", r"no column \"bdy\", only \['body'\]"),
        *(
            pytest.param(name, FILES[name][:-12], "", "is truncated or damaged", id=name)
            for name in ("a.jsonl.gz", "a.json.bz2", "a.jsonl.xz", "a.jsonl.zst", "a.parquet", "a.feather")
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, name, content, settings, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        texts(tmp_path, name, content, settings)


@pytest.mark.parametrize("seed", range(4))
def test_an_array_is_read_in_pieces_whatever_its_lines(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices('ab "\\\n[],{}é', k=rng.randrange(1, 90))) for _ in range(30)]
    monkeypatch.setattr(lines, "MAX_LINE", rng.randrange(20, 60))
    monkeypatch.setattr(json_values, "_READ_AHEAD", 1)
    content = json.dumps([{"text": word} for word in words], indent=[None, 1][seed % 2]).encode()
    assert texts(tmp_path, "a.json", content) == [f"{{{word}<end>}}" for word in words]
