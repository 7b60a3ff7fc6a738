"""Tells whether a transformers model can train on packed rows, which hold several documents each."""

from ep_moe.hf.documents import keeps_documents_apart

__all__ = ["keeps_documents_apart"]
