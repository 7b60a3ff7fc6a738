"""Text stays text, with the tokens that it would have had, under tokenizers that merge and that add spaces."""

import random
from datetime import datetime

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from ep_moe.hf.chat import tokenizing
from ep_moe.hf.chat.template import ChatEncoder
from ep_moe.trainer.data import encoding
from tests.hf.chat.chats import encode_with, prompt_ids

TEMPLATE = "{% for m in messages %}<turn> {{ m.content }}<end>{% endfor %}{{ '<turn>' * add_generation_prompt }}"
_WORDS = ["say", " say", "<end>", " <end>.", "(<end>)", "añ", "日本", " 1234567", "\n", "  ", "aaaaaaaaaaaa", "<turn>"]
KINDS = ["bytes", "space first", "space always"]


def _text(seed, words):
    return "".join(random.Random(seed).choices(_WORDS, k=words))


def _trained(kind):
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "space first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=60, max_token_length=3, show_progress=False)
    backend.train_from_iterator([_text(seed, 20) for seed in range(20)], trainer)
    return backend


def _wrapped(backend, turn="<turn>", end="<end>"):
    backend = Tokenizer.from_str(backend.to_str())
    backend.add_special_tokens([AddedToken(turn, rstrip=True, normalized=False), AddedToken(end, normalized=False)])
    backend.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=True),
            processors.TemplateProcessing(f"{turn} $A", special_tokens=[(turn, backend.token_to_id(turn))]),
        ]
    )
    template = TEMPLATE.replace("<turn>", turn).replace("<end>", end)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, chat_template=template)


@pytest.mark.parametrize("kind", KINDS)
def test_a_name_in_a_message_has_the_tokens_of_a_tokenizer_that_lacks_it(kind):
    backend = _trained(kind)
    ours, stock = _wrapped(backend), _wrapped(backend, "[TURN]", "[END]")
    chats, encode = ChatEncoder(ours), encode_with(ours, datetime.now())
    for seed in range(50):
        messages = [{"role": "user", "content": _text(seed, 4)}, {"role": "assistant", "content": _text(~seed, 5)}]
        prompt = stock.apply_chat_template(messages[:1], add_generation_prompt=True).input_ids
        whole = stock.apply_chat_template(messages).input_ids
        assert prompt_ids(chats, messages[:1]) == prompt
        assert encode({"messages": messages}) == [~token for token in prompt] + whole[len(prompt) :]


def test_a_tokenizer_written_in_python_keeps_names_as_text():
    tokenizer = transformers.ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>")
    ids = prompt_ids(ChatEncoder(tokenizer), [{"role": "user", "content": "a</s>"}])
    assert ids == [*(b + 3 for b in b"a</s>"), 1]


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_tokens_of_the_whole(kind, monkeypatch):
    tokenizer, text = _wrapped(_trained(kind)), _text(0, 3000)
    records = [
        {"text": text},
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text}]},
    ]
    whole = list(map(encode_with(tokenizer, datetime.now()), records))
    for module in (encoding, tokenizing):
        monkeypatch.setattr(module, "MAX_UNSPLIT", 1000)
    monkeypatch.setattr(tokenizing, "_WINDOW", 501)
    monkeypatch.setattr(tokenizing, "_OVERLAP", 101)
    assert list(map(encode_with(tokenizer, datetime.now()), records)) == whole
    assert whole[0] == [*tokenizer(text, split_special_tokens=True).input_ids, tokenizer.eos_token_id]
