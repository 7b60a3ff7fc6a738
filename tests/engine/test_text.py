"""From text to a prompt's ids, and from an answer's ids to text."""

import base64
import json
import random
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE

from ep_moe import Engine, SamplingParams
from ep_moe.engine import inputs
from ep_moe.models.loading.vocabulary import Detokenizer, Vocabulary
from tests.models.tiny import engine_of
from tests.tiny_models import byte_tokenizer

_ASCII = {"▁": 0, "▁yes": 1, "a": 2, "<s>": 3}


def byte_fallback_tokenizer():
    """As Mixtral's: it spells out the characters that it lacks, and drops the space that a text opens with."""
    pieces = _ASCII | {f"<0x{byte:02X}>": byte for byte in range(len(_ASCII), 256)}
    backend = Tokenizer(BPE(pieces, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


@pytest.fixture
def text_of(folder_of, monkeypatch):
    """The text of a completion that consists of the given ids. A stream must give the same."""
    engine = engine_of(folder_of("olmoe"), "cpu", tokenizer=byte_fallback_tokenizer())
    sample = inputs.sample_logits

    def text_of(prompt, answer):
        script = iter(answer * 2)

        def dictate(*args, **options):
            ids, logprobs = sample(*args, **options)
            return ids.fill_(next(script)) if len(ids) else ids, logprobs

        monkeypatch.setattr(inputs, "sample_logits", dictate)
        params = SamplingParams(max_tokens=len(answer))
        (done,) = engine.generate([prompt], params)
        assert done.token_ids == answer
        assert "".join(token.text for token in engine.stream([prompt], params)) == done.text
        return done.text

    return text_of


@pytest.mark.parametrize("prompt", ["a", "日本", "aé日", "🙂🙂", "a\ufffd", "a<s><s><s><s>", [2, 0xE6, 0x97]])
def test_an_answer_keeps_its_leading_space_after_spelt_out_characters(text_of, prompt):
    assert text_of(prompt, [_ASCII["▁yes"]]) == " yes"


def test_an_answer_that_is_cut_inside_a_character_keeps_those_before_it(text_of):
    assert text_of("日本", list("語です".encode())[:-1]) == "語で\ufffd\ufffd"


def test_an_answer_is_what_it_adds_to_the_prompt(text_of):
    rng = random.Random(0)
    spellings = {" yes": [1], "a": [2], " ": [0]} | {character: list(character.encode()) for character in "é日🙂"}
    for _ in range(12):
        prompt, answer = (rng.choices(list(spellings), k=3) for _ in range(2))
        assert text_of("a" + "".join(prompt), [id for part in answer for id in spellings[part]]) == "".join(answer)


@pytest.mark.parametrize("token", [_ASCII["<s>"], 0x97])
def test_a_run_of_special_tokens_or_stray_bytes_is_not_decoded_again_and_again(monkeypatch, token):
    tokenizer, answer, lengths = byte_fallback_tokenizer(), [0, *[token] * 300, 1], []
    expected, decode = tokenizer.decode(answer, skip_special_tokens=True), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    detokenizer = Detokenizer(Vocabulary(256, (), tokenizer), [_ASCII["<s>"]])
    assert "".join(map(detokenizer.add, answer)) == expected
    assert max(lengths) < 100


def count_tokenised(monkeypatch):
    """A list that gains the length of each text that any tokenizer encodes."""
    lengths, encode = [], transformers.PreTrainedTokenizerFast._encode_plus

    def counting(self, text, *args, **options):
        lengths.append(len(text) if isinstance(text, str) else sum(map(len, text)))
        assert sum(lengths) < 10**6
        return encode(self, text, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "_encode_plus", counting)
    return lengths


def test_a_huge_prompt_is_refused_from_its_start(folder_of, monkeypatch):
    engine, lengths = engine_of(folder_of("olmoe"), "cpu", tokenizer=byte_tokenizer()), count_tokenised(monkeypatch)
    with pytest.raises(ValueError, match=r"prompts\[0\] has 20,000,000 characters.*max_seq_len, 64"):
        engine.generate(["word " * 4_000_000])
    assert 0 < sum(lengths) < 100_000


def test_a_long_text_of_few_tokens_fits(folder_of):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("-", "")
    engine = engine_of(folder_of("olmoe"), "cpu", tokenizer=tokenizer)
    (done,) = engine.generate([("a" + "-" * 5000) * 63], SamplingParams(max_tokens=1))
    assert len(done.prompt_token_ids) == 63


def write_tiktoken(folder, filename="tiktoken.model", own_code=True):
    """A tokenizer as Kimi's: tiktoken's ranks, with the pattern that splits a text only in the model's own code."""
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / filename).write_text("".join(f"{base64.b64encode(bytes([id])).decode()} {id}\n" for id in range(256)))
    code = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code if own_code else {}))


@pytest.mark.parametrize(
    ("filename", "own_code"), [("tiktoken.model", True), ("tiktoken.model", False), ("tokenizer.model", False)]
)
def test_tiktokens_ranks_are_not_given_a_guessed_pattern(folder_of, tmp_path, filename, own_code):
    write_tiktoken(shutil.copytree(folder_of("kimi_linear"), tmp_path, dirs_exist_ok=True), filename, own_code)
    engine = Engine.from_pretrained(tmp_path, cache_tokens=64)
    with pytest.raises(ValueError, match=f"tiktoken's ranks in {filename}.*tokenizer="):
        engine.generate(["hi"])
    (done,) = engine_of(tmp_path, "cpu", tokenizer=byte_tokenizer()).generate(["hi"], SamplingParams(max_tokens=1))
    assert done.prompt_token_ids == byte_tokenizer()("hi")["input_ids"]
