"""Generates with the Engine, for a batch of prompts and then as a stream. The experts are split over the ranks.

torchrun --standalone --nproc-per-node 2 examples/generate.py
"""

import torch.distributed as dist

import ep_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder
PROMPTS = ["The capital of France is", "Water boils at", "One, two, three,"]

ep_moe.parallel.init_distributed()
rank, world = dist.get_rank(), dist.get_world_size()
engine = ep_moe.Engine.from_pretrained(MODEL, max_seq_len=512, memory_fraction=0.2)

# Every rank makes every call, with prompts of its own.
prompts = PROMPTS[rank::world]
completions = engine.generate(prompts, ep_moe.SamplingParams(temperature=0, max_tokens=8))
for prompt, completion in zip(prompts, completions, strict=True):
    print(f"rank {rank}: {prompt!r} -> {completion.text!r} ({completion.finish_reason})")

# A rank without prompts still serves its experts to the others.
chat = [{"role": "user", "content": "Name a river."}]
ids = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
for token in engine.stream([ids] if rank == 0 else [], ep_moe.SamplingParams(top_p=0.9, seed=0, max_tokens=16)):
    print(token.text, end="\n" if token.completion else "", flush=True)
dist.destroy_process_group()
