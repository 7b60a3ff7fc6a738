"""Trains one MoE layer on one device, with a loss that balances its experts.

python examples/layer.py
"""

import torch
import torch.nn.functional as F

import ep_moe

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
moe = ep_moe.MoE(
    ep_moe.Router(hidden_size=64, num_experts=8, top_k=2),
    ep_moe.Experts(hidden_size=64, intermediate_size=32, num_experts=8),
).to(device)
optimizer = torch.optim.AdamW(moe.parameters(), lr=1e-2)

for step in range(1, 51):
    x = torch.randn(4, 32, 64, device=device)
    loss = F.mse_loss(moe(x), x.abs())
    (loss + 0.01 * ep_moe.aux_loss(moe)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

print("tokens for each expert:", ep_moe.expert_load(moe)[0].tolist())
