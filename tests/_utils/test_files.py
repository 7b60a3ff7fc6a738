"""Each library reports a failed write in its own way."""

import errno

import pytest
import torch
from tokenizers import Tokenizer, models

from ep_moe._utils.files import explain_write_errors


def _with_python(path):
    path.write_bytes(b"x")


def _with_torch(path):
    with path.open("wb", buffering=0) as file:
        torch.save(torch.zeros(1000), file)


def _with_tokenizers(path):
    Tokenizer(models.BPE()).save(str(path))


@pytest.mark.parametrize("write", [_with_python, _with_torch, _with_tokenizers])
def test_a_full_disk_is_named(tmp_path, write):
    (path := tmp_path / "out").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"the disk is full, so '{path}' was not") as raised, explain_write_errors(path):
        write(path)
    assert raised.value.errno == errno.ENOSPC


def test_other_errors_keep_their_kind(tmp_path):
    with pytest.raises(IsADirectoryError), explain_write_errors(tmp_path):
        _with_tokenizers(tmp_path)
    with pytest.raises(RuntimeError, match="no write"), explain_write_errors(tmp_path):
        raise RuntimeError("no write")
