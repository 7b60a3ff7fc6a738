"""What saving a model needs from DeepSpeed's engine: its fp32 copies of 16-bit weights, and no partial file."""

from typing import Any

from ep_moe.hf.origin import note_origin
from ep_moe.sharding.master_weights import _optimized


def prepare_saving(engine: Any) -> None:
    note_origin(engine.module)
    engine.save_16bit_model = _refuse_to_save
    _optimized.update([(parameter, None) for parameter in engine.module.parameters() if parameter.requires_grad])
    optimizer = engine.optimizer
    for index, group in enumerate(getattr(optimizer, "fp16_groups", ())):
        if hasattr(optimizer, "fp32_groups_flat"):
            copies = optimizer.fp32_groups_flat[index].detach().split([parameter.numel() for parameter in group])
        else:
            copies = optimizer.fp32_groups[index]
        _optimized.update(list(zip(group, copies, strict=True)))


def _refuse_to_save(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "save_16bit_model would hold only rank 0's experts: call ep_moe.export_pretrained(engine, folder) on every rank"
    )
