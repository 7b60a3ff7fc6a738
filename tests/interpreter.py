"""Spares Triton's interpreter work that has no effect on what a kernel computes or reports."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    # It tests every 32-bit sum and product for overflow, and outside debug mode throws the answer away.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of triton.language again at every call of a device function. Once a launch and module is enough.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
