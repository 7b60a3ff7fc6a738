"""Faster versions of a transformers model's dense layers, attention and loss. `model.py` applies them.

Each replaces the `forward` of a module, so that classes and parameter names stay. Whatever call it was not probed for,
and whatever torch.compile traces, goes to the module's own code.
"""
