"""Trains a small Qwen3-MoE to count, with its experts split over the ranks. A second run resumes the first.

torchrun --standalone --nproc-per-node 2 examples/train.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import ep_moe

OUTPUT = Path("runs/train")

device = ep_moe.parallel.init_distributed()
config = transformers.Qwen3MoeConfig(
    vocab_size=64,
    hidden_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_experts=8,
    num_experts_per_tok=2,
)
torch.manual_seed(0)  # every rank starts from the same weights
model = ep_moe.parallelize(transformers.Qwen3MoeForCausalLM(config))  # or ep_moe.from_pretrained(name)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)  # always after parallelize

done = 0
if (OUTPUT / "checkpoint/checkpoint.json").exists():
    done = ep_moe.load_checkpoint(OUTPUT / "checkpoint", model, optimizer)["step"]

for step in range(done + 1, done + 11):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # each rank has its own batch
    ids = ((torch.randint(64, (4, 1)) + torch.arange(16)) % 64).to(device)
    loss = model(ids, labels=ids).loss
    (loss + 0.01 * ep_moe.aux_loss(model)).backward()
    ep_moe.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

ep_moe.save_checkpoint(OUTPUT / "checkpoint", model, optimizer, extra={"step": step})
ep_moe.export_pretrained(model, OUTPUT / "model")
dist.destroy_process_group()
