"""Every family of the installed transformers: stock PEFT computes our adapters, and we compute PEFT's."""

import pytest
import torch

from ep_moe import add_lora, export_adapters, load_adapters
from tests.families import families, tiny_family
from tests.training.adapters.oracle import adapted_paths, assert_same_logits, logits_of, peft_loads, with_peft
from tests.training.models import fill_adapters

pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")  # PEFT only warns of tensors that it does not load

# Latent attention with shared experts, transposed experts, and a Linear whose weight is read. The others are slow.
QUICK = ("deepseek_v3", "gpt_oss", "jamba")
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in families()]
TOLERANCE = 1e-4


def _adapted(family):
    model = fill_adapters(add_lora(tiny_family(family), 2, alpha=1, targets="all"))
    assert not torch.allclose(logits_of(model, family), logits_of(tiny_family(family), family), atol=1e-3)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_acts_as_if_merged(family):
    model, merged = _adapted(family), tiny_family(family)
    for path in adapted_paths(model):
        lora, module = model.get_submodule(path).lora, merged.get_submodule(path)
        if hasattr(lora, "a"):
            updates = {"weight": lora.b @ lora.a}
        else:
            first = "gate_up_proj" if module.has_gate else "up_proj"
            updates = {first: lora.gate_up_b @ lora.gate_up_a, "down_proj": lora.down_b @ lora.down_a}
        for name, update in updates.items():  # new parameters, as some families tie theirs
            update = update.mT if getattr(module, "is_transposed", False) else update
            setattr(module, name, torch.nn.Parameter(getattr(module, name) + update / 2))
    assert_same_logits(model, merged, family, TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_ours(tmp_path, family):
    export_adapters(model := _adapted(family), tmp_path / "ours")
    assert_same_logits(load_adapters(tmp_path / "ours", tiny_family(family)), model, family, 0)
    try:
        stock = peft_loads(tmp_path / "ours", tiny_family(family))
    except UserWarning:
        _pefts_own(family).save_pretrained(tmp_path / "theirs")
        with pytest.raises(UserWarning, match="missing adapter keys"):
            peft_loads(tmp_path / "theirs", tiny_family(family))
        pytest.skip("PEFT cannot load its own adapters for this family")
    assert_same_logits(stock, model, family, TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_we_load_pefts(tmp_path, family):
    (stock := _pefts_own(family)).save_pretrained(tmp_path)
    assert_same_logits(load_adapters(tmp_path, tiny_family(family)), stock, family, TOLERANCE)


def _pefts_own(family):
    stock = tiny_family(family)
    experts = [(path, module) for path, module in stock.named_modules() if hasattr(module, "is_concatenated")]
    matrices = [name for path, m in experts for name, p in m.named_parameters(path, recurse=False) if p.ndim == 3]
    paths = adapted_paths(add_lora(tiny_family(family), 2, targets="all"))
    return with_peft(stock, target_modules=[p for p in paths if p not in dict(experts)], target_parameters=matrices)
