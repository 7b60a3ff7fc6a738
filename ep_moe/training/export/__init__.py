"""Folders that stock transformers loads."""
