"""Teaches a split model preferences with TRL's DPOTrainer.

torchrun --standalone --nproc-per-node 2 examples/trl_dpo.py
"""

import os

import datasets
import torch
import torch.distributed as dist
import trl

import ep_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder
DATA = [
    {"prompt": "The office cat is called", "chosen": " Biscuit.", "rejected": " Tom."},
    {"prompt": "The office plant is called", "chosen": " Fernando.", "rejected": " a fern."},
]

model = ep_moe.add_lora(ep_moe.from_pretrained(MODEL), rank=8)
reference = ep_moe.from_pretrained(MODEL)  # or TRL would load a whole copy on every rank
args = trl.DPOConfig(
    "runs/dpo",
    max_steps=3,
    per_device_train_batch_size=1,
    learning_rate=1e-4,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = trl.DPOTrainer(model, reference, args, train_dataset=datasets.Dataset.from_list(DATA))
trainer.train()
trainer.save_model()  # every rank calls it
if trainer.is_world_process_zero():
    print("saved:", sorted(os.listdir(args.output_dir)))
dist.destroy_process_group()
