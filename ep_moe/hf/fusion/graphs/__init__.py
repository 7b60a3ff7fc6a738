"""Replays decoder layers as CUDA graphs, where Python would take longer to launch their kernels than they run.

A graph repeats what the layer did at its capture. So each call checks that nothing has changed which the layer's Python
could read (`contents.py`, `arguments.py`), and that none of that Python is the user's. Any other call runs eagerly.
"""
