"""How well a placement planned on one half of a text balances the other half, on a trained model's routing.

python benchmarks/rebalancing.py COUNTS.json

Where COUNTS.json does not exist, the model runs once, in fp32 on the CPU, to write it.
"""

import json
import platform
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import ep_moe
from ep_moe.parallel.placement.planner import plan_placements
from ep_moe.parallel.placement.table import Placements

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, WINDOW = 8192, 1024
RANKS = 8


@torch.no_grad()
def count_routing() -> dict:
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["objects"] + topics["types"]).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, experts_implementation="eager"
    )
    halves = []
    for half in torch.tensor(tokens[:TOKENS]).view(2, -1, WINDOW):
        with ep_moe.record_routing(model) as record:
            for window in half:
                model(window[None], use_cache=False, logits_to_keep=1)
        experts = model.config.num_local_experts
        halves.append([ids.flatten().long().bincount(minlength=experts).tolist() for ids in record.ids])
    return {
        "made_by": "benchmarks/rebalancing.py",
        "model": MODEL,
        "text": f"The first {TOKENS} tokens of 'Objects, values and types' and 'The standard type hierarchy', from the "
        f"Python {platform.python_version()} Language Reference (Python Software Foundation, PSF License), "
        f"in windows of {WINDOW}",
        "counts": "[half, layer, expert]: the tokens that chose the expert",
        "halves": halves,
    }


def report(halves: list) -> None:
    layers, experts = len(halves[0]), len(halves[0][0])
    contiguous = Placements(experts, [torch.arange(experts).view(RANKS, -1).tolist()] * layers)
    print(f"The busiest of {RANKS} ranks over the mean: mean over layers (worst layer)")
    for planned_on, other in [(0, 1), (1, 0)]:
        plans = {f"{spare} spare": plan_placements(halves[planned_on], RANKS, spare_slots=spare) for spare in range(3)}
        print(f"planned on half {planned_on + 1}")
        for name, plan in {"contiguous": contiguous, **plans}.items():
            own, held_out = plan.imbalance(halves[planned_on]), plan.imbalance(halves[other])
            print(f"  {name:10}  own half {own.mean():.3f}  other half {held_out.mean():.3f} ({held_out.max():.3f})")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    if not path.exists():
        path.write_text(json.dumps(count_routing(), separators=(",", ":")).replace("],[", "],\n[") + "\n")
    report(json.loads(path.read_text())["halves"])
