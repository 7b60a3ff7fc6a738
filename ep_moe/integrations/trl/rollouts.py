"""Samples TRL's completions on an Engine that is awake only for that."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.engine import Completion, Engine, SamplingParams
from ep_moe.integrations.trl.settings import NO_LIMIT
from ep_moe.moe.module_state import is_exact, split_state, training_group
from ep_moe.parallel.collectives import fail_together

_MAX_BATCH = 256


def engine_for(model: nn.Module, tokenizer: Any, args: Any, options: Mapping[str, Any]) -> Engine:
    """Asleep. `args` is TRL's config, and `options` are the user's."""
    rows = max(args.generation_batch_size // args.world_size, args.per_device_eval_batch_size)
    defaults: dict[str, Any] = {"max_batch_size": min(rows, _MAX_BATCH)}
    # As autocast does, which an exact model ignores.
    if args.bf16 and not is_exact(model) and (split_state(model).dtype or model.dtype) == torch.float32:
        defaults["dtype"] = torch.bfloat16
    engine = Engine.from_model(model, tokenizer=tokenizer, **defaults | dict(options))
    engine.sleep(weights=True)
    return engine


class Rollouts:
    """All ranks make each call together."""

    def __init__(self, engine: Engine, model: nn.Module, params: SamplingParams) -> None:
        self._engine, self._model, self._params = engine, model, replace(params, routing=not engine.exact)
        self._key: Hashable = None
        self._turns: list[list[Completion]] = []

    @contextmanager
    def awake(self, key: Hashable) -> Iterator[None]:
        """With the model's present weights, whatever has changed them. The seeds come from the text of `key`."""
        self._key, self._turns = key, []
        self._engine.update_weights(self._model)
        self._engine.wake()
        yield
        self._engine.sleep(weights=True)  # not after an error, which the other ranks may not have

    def sample(self, prompts: list[list[int]], rank: int) -> list[Completion]:
        """One turn. In the first, all ranks have as many prompts, and a row's seed is the same at any world size."""
        room, longest = self._params.max_tokens, self._engine.max_seq_len
        with fail_together(training_group(self._model)):
            # Of a later turn, TRL keeps only as many tokens as the first one had room for.
            if not self._turns and room != NO_LIMIT and (length := max(map(len, prompts))) + room > longest:
                raise ValueError(
                    f"a prompt has {length} tokens and max_completion_length is {room}, but the Engine's max_seq_len "
                    f"is {longest}"
                )
        turn, rows = (len(self._turns), rank) if self._turns else 0, enumerate(prompts, rank * len(prompts))
        seeds = [_seed(self._key, turn, row, prompt) for row, prompt in rows]
        self._turns.append(self._engine.generate(prompts, [replace(self._params, seed=seed) for seed in seeds]))
        return self._turns[-1]

    def routing(self, rows: list[list[int]]) -> Tensor | None:
        """int16 [rows, longest, layers, K]: the experts that each row's tokens took, or -1. None in exact mode."""
        if not self._params.routing:
            return None
        (first, *turns), self._turns = self._turns, []
        layers, _, top_k = _routing_of(first[0]).shape
        ids = torch.full((len(rows), max(map(len, rows)), layers, top_k), -1, dtype=torch.int16)
        for row, tokens in enumerate(rows):
            # TRL does not say whose tool call a later turn answers, so the tokens must tell.
            later = [done for turn in turns for done in turn if _is_part_of(tokens, done)]
            for done in reversed([first[row], *later]):  # a token keeps the experts of the turn that first ran it
                count = min(len(done.prompt_token_ids) + len(done.token_ids) - 1, len(tokens))
                ids[row, :count] = _routing_of(done)[:, :count].transpose(0, 1)
        return ids


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _routing_of(done: Completion) -> Tensor:
    assert done.routing is not None
    return done.routing


def _is_part_of(tokens: list[int], done: Completion) -> bool:
    """TRL may have cut its end off."""
    own = (done.prompt_token_ids + done.token_ids)[: len(tokens)]
    return len(done.prompt_token_ids) <= len(tokens) and own == tokens[: len(own)]
