"""Teaches a split model to give short, right products, with TRL's GRPO and rollouts on the Engine.

torchrun --standalone --nproc-per-node 2 examples/grpo.py
"""

import os
import re

import datasets
import torch
import torch.distributed as dist
import trl

import ep_moe
from ep_moe.integrations.trl import GRPOTrainer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder
DATA = [
    {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": str(a * b)}
    for a in range(11, 20)
    for b in range(3, 10)
]


def reward(completions, answer, **unused):
    """1 for the right number at the end, less a little for each character. Other columns come by their names."""
    texts = [completion[0]["content"] for completion in completions]
    last = [re.findall(r"\d+", text)[-1:] for text in texts]
    return [(found == [right]) - len(text) / 100 for found, right, text in zip(last, answer, texts, strict=True)]


model = ep_moe.add_lora(ep_moe.from_pretrained(MODEL, exact=True), rank=8, targets="all")
args = trl.GRPOConfig(
    "runs/grpo",
    max_steps=2,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=16,
    learning_rate=1e-4,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = GRPOTrainer(model, reward, args, train_dataset=datasets.Dataset.from_list(DATA))
trainer.train()
trainer.save_model()  # every rank calls it
if trainer.is_world_process_zero():
    for log in trainer.state.log_history[:-1]:
        difference = log["sampling/sampling_logp_difference/max"]
        print(f"step {log['step']}: reward {log['reward']:.2f}, largest difference {difference}")
    print("saved:", sorted(os.listdir(args.output_dir)))
dist.destroy_process_group()
