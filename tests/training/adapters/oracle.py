"""Stock PEFT on the stock model, as the oracle of our adapters."""

import torch

from tests.families import VOCAB, inputs_for
from tests.training.models import assert_match

IDS = torch.randint(1, VOCAB, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits_of(model, family=None):
    device = next(model.parameters()).device
    return model.eval()(**inputs_for(family, IDS.to(device)), use_cache=False).logits.cpu()


def assert_same_logits(model, other, family=None, tolerance=1e-5):
    assert_match({"logits": logits_of(model, family)}, {"logits": logits_of(other, family)}, tolerance)


def with_peft(model, **options):
    """PEFT's adapters, and what else it trains, with values that matter."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | options))
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora." not in name:
            noise = 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
            parameter.data = noise if "lora_A" in name or "lora_B" in name else parameter.data + noise
    return model


def peft_loads(folder, model):
    import peft

    return peft.PeftModel.from_pretrained(model, folder)


def adapted_paths(model):
    return [name.removesuffix(".lora") for name, _ in model.named_modules() if name.endswith(".lora")]
