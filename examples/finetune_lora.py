"""Fine-tunes a model with LoRA, and exports folders that stock transformers and PEFT load.

torchrun --standalone --nproc-per-node 2 examples/finetune_lora.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import ep_moe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # or a folder
OUTPUT = Path("runs/lora")
TEXTS = ["The office cat is called Biscuit.", "The office plant is called Fernando."]

device = ep_moe.parallel.init_distributed()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = ep_moe.add_lora(ep_moe.from_pretrained(MODEL), rank=8, targets="all")
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

text = TEXTS[dist.get_rank() % len(TEXTS)]  # each rank has its own batch
ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
for step in range(1, 4):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

# Every rank makes these calls, and the first one writes.
ep_moe.export_pretrained(model, OUTPUT / "model", tokenizer=tokenizer)  # with the adapters merged in
ep_moe.export_adapters(model, OUTPUT / "adapters")  # for PEFT
ep_moe.save_adapters(OUTPUT / "adapters.safetensors", model)
if dist.get_rank() == 0:
    print("transformers loads", type(transformers.AutoModelForCausalLM.from_pretrained(OUTPUT / "model")).__name__)
dist.destroy_process_group()
