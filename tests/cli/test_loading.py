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
