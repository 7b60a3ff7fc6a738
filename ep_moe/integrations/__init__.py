"""Adapters to other libraries. Importing this package imports none of them."""

from ep_moe.integrations import deepspeed, documents, transformers, trl

__all__ = ["deepspeed", "documents", "transformers", "trl"]
