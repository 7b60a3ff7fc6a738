"""What the GRPO trainer refuses before it loads a model, and the canaries for TRL's private names."""

import ast
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl

from ep_moe.integrations.trl import GRPOTrainer, compat, resume, settings
from tests.cli.commands import ROOT


def source_of(name):
    return textwrap.dedent(inspect.getsource(getattr(trl.GRPOTrainer, name)))


def config(folder, **values):
    return trl.GRPOConfig(str(folder), use_cpu=True, bf16=False, **values)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_vllm", True),
        ("use_transformers_continuous_batching", True),
        ("cache_implementation", "static"),
        ("cast_lm_head_to_fp32", True),
        ("vllm_gpu_memory_utilization", 0.5),
        ("vllm_structured_outputs_regex", "a+"),
        ("temperature", 0.0),
        ("top_p", 2.0),
        ("generation_kwargs", {"num_beams": 2}),
        ("generation_kwargs", {"do_sample": False}),
        ("generation_kwargs", {"temperature": 0.5}),  # the loss would keep the config's
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        GRPOTrainer(str(tmp_path), args=config(tmp_path, **{name: value}))


@pytest.mark.parametrize("name", ["rollout_func", "quantization_config"])
def test_so_is_an_argument(tmp_path, name):
    with pytest.raises(ValueError, match=name):
        GRPOTrainer(str(tmp_path), args=config(tmp_path), **{name: print})


def test_only_text_passes():
    settings.check_only_text([{"prompt": "a", "images": []}, {"prompt": [{"content": [{"type": "text"}]}]}])
    for example in ({"prompt": "a", "image": object()}, {"prompt": [{"content": [{"type": "video"}]}]}):
        with pytest.raises(ValueError, match="only text"):
            settings.check_only_text([example])


def test_a_rollouts_file_of_version_1_opens(tmp_path):
    trainer = SimpleNamespace(args=config(tmp_path, num_iterations=2), model=torch.nn.Module())
    resume.load_rollouts(trainer, Path(__file__).parent / "fixtures/rollouts-v1")
    count, [batch] = compat.buffer_of(trainer)
    assert count == 3 and batch["completion_ids"].tolist() == [[4, 5]] and batch["engine_step"] == 2
    other = SimpleNamespace(args=config(tmp_path, num_iterations=3), model=torch.nn.Module())
    with pytest.warns(UserWarning, match="makes new ones"):
        resume.load_rollouts(other, Path(__file__).parent / "fixtures/rollouts-v1")
    assert vars(other).keys() == {"args", "model"}


def test_each_override_is_listed_and_a_release_without_one_is_refused(monkeypatch):
    inherited = {name for name in vars(GRPOTrainer) if hasattr(trl.GRPOTrainer, name)}
    assert {name for name in inherited if name[0] == "_" != name[1]} == set(compat.OVERRIDDEN)
    compat.check_release()
    monkeypatch.delattr(trl.GRPOTrainer, "_generate_single_turn")
    with pytest.raises(ImportError, match="_generate_single_turn"):
        compat.check_release()


def test_what_generate_returns():
    returned = ast.parse(source_of("_generate")).body[0].body[-1].value.elts
    fields = compat.Generated._fields
    assert tuple(name.id for name in returned[: len(fields)]) == fields


def test_where_trl_keeps_its_metrics_and_batches():
    trainer = SimpleNamespace(model=torch.nn.Module().eval(), _metrics={"eval": {"a": [1.0]}})
    assert compat.metric(trainer, "a") == [1.0] and "self._metrics[mode].items()" in source_of("log")
    compat.set_buffer(trainer, 2, None)
    assert compat.buffer_of(trainer) == (2, [])
    assert "self._step % generate_every == 0 or self._buffered_inputs is None" in source_of("_prepare_inputs")


def test_what_keeps_the_ranks_together_in_the_tool_loop():
    condition = source_of("_tool_call_loop").partition("sync_processes = ")[2].splitlines()[0]
    trainer = SimpleNamespace(use_vllm=False, vllm_mode="colocate")
    with compat.tool_turns_together(trainer):
        assert eval(condition, {"self": trainer})
    assert not trainer.use_vllm


@pytest.mark.slow
def test_importing_the_package_imports_no_trl():
    script = "import sys, ep_moe; ep_moe.integrations.trl; assert 'trl' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
