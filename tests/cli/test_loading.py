"""What the commands say of a config that was edited by hand."""

import json

import pytest

from ep_moe.cli.errors import CommandError
from ep_moe.cli.loading import read_config


def read(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps({"model_type": "granitemoe", "num_hidden_layers": 1} | settings), encoding="utf-8")
    return read_config(str(path), is_file=True)


@pytest.mark.parametrize("top_k", [0, -1])
def test_a_token_needs_an_expert(tmp_path, top_k):
    assert read(tmp_path, num_experts_per_tok=1).num_experts_per_tok == 1
    with pytest.raises(CommandError, match=f"has num_experts_per_tok {top_k}, expected at least 1"):
        read(tmp_path, num_experts_per_tok=top_k)


def test_a_value_of_the_wrong_type_is_named_with_the_right_one(tmp_path):
    with pytest.raises(CommandError, match=r"'hidden_size'.*expected int, got str") as caught:
        read(tmp_path, hidden_size="64")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'\xef\xbb\xbf{"model_type": "mixtral"}', "UTF-8 BOM"),
        ('{"model_type": "mixtral"}'.encode("utf-16"), "'utf-8' codec can't decode"),
        (b'{"model_type": "mixtral",\n}', r"line \d column"),
        (b'{"model_type": "vit"}', r"\(vit\) is not a causal language model"),
        (b'{"model_type": "mixtral", "hidden_act": "silo"}', "cannot be built: .*silo"),
    ],
)
def test_a_file_that_cannot_be_used_gets_its_cause(tmp_path, content, cause):
    (path := tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        read_config(str(path), is_file=True)


@pytest.mark.parametrize("count", [5, 32])
def test_key_heads_must_divide_the_query_heads(tmp_path, count):
    assert read(tmp_path, num_attention_heads=16, num_key_value_heads=4).num_key_value_heads == 4
    with pytest.raises(
        CommandError, match=f"num_key_value_heads {count}, which does not divide num_attention_heads 16"
    ):
        read(tmp_path, num_attention_heads=16, num_key_value_heads=count)


def test_mla_may_keep_its_default_key_heads(tmp_path):
    config = read(tmp_path, model_type="deepseek_v3", first_k_dense_replace=0, num_attention_heads=16)
    assert config.num_key_value_heads == 128
