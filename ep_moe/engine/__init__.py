"""Generation with the experts split over ranks."""

from ep_moe.engine.engine import Engine
from ep_moe.engine.params import SamplingParams
from ep_moe.engine.requests import Completion, Token

__all__ = ["Completion", "Engine", "SamplingParams", "Token"]
