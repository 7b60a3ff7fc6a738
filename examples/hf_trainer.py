"""Fine-tunes a split model with transformers' Trainer.

torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py
"""

import os

import torch
import torch.distributed as dist
import transformers

import ep_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder
TEXTS = ["The office cat is called Biscuit.", "The office plant is called Fernando."]

model = ep_moe.add_lora(ep_moe.from_pretrained(MODEL), rank=8)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS).input_ids]
args = transformers.TrainingArguments(
    "runs/trainer",
    max_steps=3,
    per_device_train_batch_size=1,
    learning_rate=1e-3,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(model, args, transformers.DataCollatorWithFlattening(), data)
trainer.train()
trainer.save_model()  # every rank calls it
if trainer.is_world_process_zero():
    print("saved:", sorted(os.listdir(args.output_dir)))
dist.destroy_process_group()
