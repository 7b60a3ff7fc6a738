"""Adapters to other libraries. Importing this package imports none of them."""

from ep_moe.integrations import transformers

__all__ = ["transformers"]
