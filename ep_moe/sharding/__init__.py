"""Finds and splits the experts of a module tree, whether they are ours or transformers'."""
