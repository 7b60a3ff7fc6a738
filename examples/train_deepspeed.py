"""Trains a small Mixtral to count under DeepSpeed's ZeRO-2, with its experts split. It needs the `deepspeed` extra.

torchrun --standalone --nproc-per-node 2 examples/train_deepspeed.py
"""

import torch
import torch.distributed as dist
import transformers

import ep_moe

DEEPSPEED_CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},  # torch's needs no compiler
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000},
}

device = ep_moe.parallel.init_distributed()
config = transformers.MixtralConfig(
    vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_attention_heads=8
)
torch.manual_seed(0)  # every rank starts from the same weights
model = transformers.MixtralForCausalLM(config)
engine, *_ = ep_moe.integrations.deepspeed.initialize(model, ep_size=dist.get_world_size(), config=DEEPSPEED_CONFIG)

torch.manual_seed(dist.get_rank())  # each rank has its own batch
for step in range(1, 11):
    ids = ((torch.randint(64, (4, 1)) + torch.arange(16)) % 64).to(device)
    loss = engine(ids, labels=ids).loss
    engine.backward(loss + 0.01 * ep_moe.aux_loss(engine))
    engine.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

ep_moe.export_pretrained(engine, "runs/deepspeed/model")
dist.destroy_process_group()
