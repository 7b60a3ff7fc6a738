"""Splits the experts of a stock transformers model over the ranks, and calls its own `generate`.

torchrun --standalone --nproc-per-node 2 examples/split_transformers.py
"""

import torch.distributed as dist
import transformers

import ep_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder
PROMPTS = ["The capital of France is", "Water boils at"]

device = ep_moe.parallel.init_distributed()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
# Split before moving, so that a GPU never holds all the experts.
model = ep_moe.shard_experts(transformers.AutoModelForCausalLM.from_pretrained(MODEL)).to(device)

inputs = tokenizer(PROMPTS[dist.get_rank() % len(PROMPTS)], return_tensors="pt").to(device)
# With synced_gpus, a rank that finishes first keeps serving its experts.
tokens = model.generate(**inputs, max_new_tokens=8, synced_gpus=True)
print(f"rank {dist.get_rank()}: {tokenizer.decode(tokens[0])!r}")
dist.destroy_process_group()
