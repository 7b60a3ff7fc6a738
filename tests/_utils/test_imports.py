"""`when_imported`."""

import importlib
import importlib.util
import sys

from ep_moe._utils.imports import when_imported


def test_the_action_follows_the_import_or_comes_at_once(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    seen = []
    when_imported("late_module", lambda module: seen.append(module.value))
    when_imported("late_module", lambda module: seen.append(-module.value))
    assert importlib.util.find_spec("late_module") and seen == []
    importlib.import_module("late_module")
    assert seen == [3, -3]
    when_imported("late_module", lambda module: seen.append(module.value))
    assert seen == [3, -3, 3]
    del sys.modules["late_module"]
