"""Ranks whose requests come and go, each with its own options."""

import pytest
import torch.distributed as dist

from tests.engine.oracle import assert_right, come_and_go
from tests.models.tiny import engine_of, shared_model
from tests.tiny_models import byte_tokenizer


def _come_and_go(device, folder):
    engine, rank = engine_of(folder, device, tokenizer=byte_tokenizer()), dist.get_rank()
    if rank:
        with pytest.raises(ValueError, match="id 999"):
            engine.add_request([999])
    results = come_and_go(engine, 1 + rank, [16, 8][rank])

    last = engine.add_request([1]) if rank else None
    with pytest.raises(RuntimeError, match="has not ended"):
        engine.generate([])
    engine.step()
    assert engine.has_work()  # also on the rank that has no request
    engine.abort(last)
    assert (engine.step(), engine.has_work()) == ([], False)
    return results


def test_random_adds_and_aborts_give_transformers_results(run_ranks, folder_of):
    for results in run_ranks(2, _come_and_go, folder_of("olmoe")):
        for result in results:
            assert_right(shared_model("olmoe"), *result, byte_tokenizer())
