"""Reinforcement learning that rewards short answers: the Engine samples, and a trainer replays its routing.

torchrun --standalone --nproc-per-node 2 examples/rollouts.py
"""

import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

import ep_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder

device = ep_moe.parallel.init_distributed()
model = ep_moe.add_lora(ep_moe.from_pretrained(MODEL), rank=8)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
engine = ep_moe.Engine.from_model(model, tokenizer=tokenizer, max_seq_len=512, cache_tokens=4096)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
chat = [{"role": "user", "content": "Name a river."}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

for step in range(1, 3):
    group = engine.generate([prompt] * 4, ep_moe.SamplingParams(max_tokens=12, logprobs=True, routing=True))
    rewards = torch.tensor([-float(len(done.text)) for done in group])
    engine.sleep()  # training gets the KV cache's memory

    tokens = pad_sequence([torch.tensor(prompt + done.token_ids) for done in group], batch_first=True)
    sampled = pad_sequence([torch.tensor(done.logprobs) for done in group], batch_first=True, padding_value=torch.inf)
    routing = pad_sequence([done.routing.transpose(0, 1) for done in group], padding_value=-1).permute(2, 1, 0, 3)
    with ep_moe.replay_routing(model, routing):  # [layers, batch, tokens, top_k]
        logprobs = ep_moe.token_logprobs(model, tokens.to(device))[:, len(prompt) - 1 :].cpu()
    ratios = (logprobs - sampled).exp()  # near 1, and 0 for padding
    (-(ratios * (rewards - rewards.mean())[:, None]).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    engine.update_weights(model)
    engine.wake()
    print(f"step {step}: reward {rewards.mean():.1f}, ratio {ratios[sampled.isfinite()].mean():.1f}")
dist.destroy_process_group()
