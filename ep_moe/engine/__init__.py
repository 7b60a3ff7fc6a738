"""Batch generation with the experts split over ranks. docs/inference.md describes it."""

from ep_moe.engine.engine import Engine
from ep_moe.engine.requests import Completion, SamplingParams
from ep_moe.engine.streaming import Token

__all__ = ["Completion", "Engine", "SamplingParams", "Token"]
