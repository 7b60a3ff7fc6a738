"""The options of `ep-moe train`."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ep_moe.cli.options import DEFAULT_TIMEOUT, DeviceOption, TimeoutOption, finite
from ep_moe.cli.train.config_file import use_config_file
from ep_moe.moe.spare_slots import MAX_SLOTS


class Decay(StrEnum):
    cosine = "cosine"
    linear = "linear"
    constant = "constant"
    wsd = "wsd"


class OptimizerName(StrEnum):
    adamw = "adamw"
    muon = "muon"


class BackendName(StrEnum):
    fsdp = "fsdp"
    deepspeed = "deepspeed"


class Precision(StrEnum):
    bfloat16 = "bfloat16"
    float32 = "float32"


class PackedFormat(StrEnum):
    nf4 = "nf4"
    fp8 = "fp8"


def _option(panel: str, text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, callback=finite if limits else None, **limits)


@dataclass
class Options:
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub name or folder to fine-tune, or a config file to pre-train.")
    ]
    data: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...",
            help="Files, folders or Hub names. Settings follow commas: NAME,split=train,text=COLUMN,weight=2.",
        ),
    ]
    output: Annotated[
        Path | None, typer.Option(help="The run's folder. A run that it holds is resumed, or extended by more steps.")
    ] = None
    config: Annotated[
        Path | None,
        typer.Option(help="A YAML file of options. The command line wins.", is_eager=True, callback=use_config_file),
    ] = None
    dry_run: Annotated[bool, typer.Option(help="Show samples with their targets, and the counts. Train nothing.")] = (
        False
    )

    tokenizer: Annotated[str | None, _option("Data", "A Hub name or folder. Default: the model's.")] = None
    eval_data: Annotated[list[str] | None, _option("Data", "A source to evaluate on. May be repeated.")] = None
    eval_fraction: Annotated[float, _option("Data", "Without --eval-data, the fraction held out.", min=0, max=0.5)] = (
        0.02
    )
    seq_len: Annotated[int, _option("Data", "Tokens in a packed sequence.", min=1)] = 1024
    isolate_documents: Annotated[bool, _option("Data", "Keep attention inside each document.")] = True
    seed: Annotated[int, _option("Data", "For the order of the data and fresh weights.", min=0, max=2**32)] = 0

    optimizer: Annotated[OptimizerName, _option("Optimizer", "muon leaves AdamW what is no hidden matrix.")] = (
        OptimizerName.adamw
    )
    master_weights: Annotated[bool, _option("Optimizer", "Train fp32 weights, not bf16 ones rounded at random.")] = True
    steps: Annotated[int | None, _option("Optimizer", "Default: as many as --epochs take.", min=1)] = None
    epochs: Annotated[float, _option("Optimizer", "Passes over the data.", min=1e-6)] = 1.0
    batch_size: Annotated[int, _option("Optimizer", "Sequences in a step, over all ranks.", min=1)] = 16
    lr: Annotated[
        float | None, _option("Optimizer", "The peak. Default: 2e-5, or 3e-4 for LoRA and pre-training.", min=0)
    ] = None
    warmup: Annotated[float, _option("Optimizer", "The fraction of the steps that warm up.", min=0, max=1)] = 0.05
    decay: Annotated[Decay, _option("Optimizer", "How the rate falls to a tenth. wsd first holds it.")] = Decay.cosine
    decay_fraction: Annotated[float, _option("Optimizer", "Of the steps, for wsd's decay.", min=0, max=1)] = 0.2
    weight_decay: Annotated[float, _option("Optimizer", "On matrices.", min=0)] = 0.01
    max_grad_norm: Annotated[float, _option("Optimizer", "0 does not clip.", min=0)] = 1.0
    lora_rank: Annotated[int | None, _option("Optimizer", "Train only adapters, of this rank.", min=1)] = None
    lora_alpha: Annotated[float | None, _option("Optimizer", "Default: the rank.", min=1e-6)] = None
    lora_targets: Annotated[
        str | None, _option("Optimizer", "all, experts, or modules' names with commas. Default: all.")
    ] = None

    aux_loss: Annotated[
        float | None,
        _option("Balance", "Its weight. Default: as strong as the config's, or 0 with LoRA or biases.", min=0),
    ] = None
    z_loss: Annotated[float, _option("Balance", "The router z-loss's weight.", min=0)] = 0.0
    bias_rate: Annotated[
        float | None, _option("Balance", "Default: 0.001 if the routers have biases, but 0 with LoRA.", min=0)
    ] = None
    capacity_factor: Annotated[float | None, _option("Balance", "Default: no token is dropped.", min=1e-6)] = None
    spare_slots: Annotated[
        int | None,
        _option("Balance", "Busy experts that a rank may borrow. Default: 2 where that pays.", min=0, max=MAX_SLOTS),
    ] = None

    backend: Annotated[BackendName, _option("Machine", "FSDP2, or DeepSpeed with ZeRO-2.")] = BackendName.fsdp
    deepspeed_config: Annotated[Path | None, _option("Machine", "A JSON file with other ZeRO settings.")] = None
    ep_size: Annotated[int | None, _option("Machine", "Ranks that share one set of experts. Default: all.", min=1)] = (
        None
    )
    node_size: Annotated[int | None, _option("Machine", "Ranks in a node. Default: those of a host.", min=1)] = None
    cp_size: Annotated[int, _option("Machine", "Ranks that each compute a part of the same sequences.", min=1)] = 1
    micro_batch_size: Annotated[int, _option("Machine", "Sequences that a rank runs at once.", min=1)] = 1
    checkpoint_activations: Annotated[bool, _option("Machine", "Recompute each layer in backward.")] = False
    selective_checkpointing: Annotated[
        bool, _option("Machine", "Recompute each layer, except for its attention and its dispatch.")
    ] = False
    offload: Annotated[bool, _option("Machine", "Keep weights, gradients and moments in host memory.")] = False
    dtype: Annotated[Precision | None, _option("Machine", "To compute in. Default: bfloat16 on a GPU.")] = None
    quantize: Annotated[PackedFormat | None, _option("Machine", "Pack the experts as they load, for LoRA.")] = None
    dequantize: Annotated[bool, _option("Machine", "Widen a quantised checkpoint, to train all weights.")] = False
    device: DeviceOption = None
    timeout: TimeoutOption = DEFAULT_TIMEOUT
    save_every: Annotated[int, _option("Machine", "Steps between checkpoints.", min=1)] = 200
    background_save: Annotated[bool, _option("Machine", "Write checkpoints from host memory, while training.")] = False
    keep_checkpoints: Annotated[int, _option("Machine", "How many of the last checkpoints stay.", min=1)] = 1
    eval_every: Annotated[int, _option("Machine", "Steps between evaluations.", min=1)] = 200
    wandb_project: Annotated[str | None, _option("Machine", "Also log to this project of Weights & Biases.")] = None

    @property
    def folder(self) -> Path:
        """`output`, which only a dry run may lack."""
        assert self.output is not None
        return self.output

    @property
    def pretrains(self) -> bool:
        return is_config_file(self.model)

    @property
    def least_ranks(self) -> int:
        return math.lcm(self.ep_size or 1, self.cp_size)


def is_config_file(model: str) -> bool:
    return model.endswith(".json") and not Path(model).is_dir()


def lora_targets(text: str | None) -> Any:
    """`--lora-targets` as `add_lora` takes it."""
    return text if text in ("all", "experts") else [name.strip() for name in str(text).split(",")]
