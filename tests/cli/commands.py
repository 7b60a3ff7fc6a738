"""Runs the command line as a user would, and stock transformers to compare it with."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from ep_moe.cli.main import main
from tests.processes import as_one, run_processes

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'bot:' * add_generation_prompt }}"


def start(command, **environment):
    return subprocess.Popen(
        [str(part) for part in command],
        cwd=ROOT,
        env=os.environ | {"PYTHON": sys.executable} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=150):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # not kill: torchrun has to stop its ranks
        pytest.fail(f"still running after {timeout} s:\n{process.communicate()[1]}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def on_one_node(ranks, *arguments, timeout=150):
    """Through the real torchrun, where every rank imports everything again. Prefer `on_ranks`."""
    return finish(start([ROOT / "launch/one_node.sh", ranks, *arguments]), timeout)


def on_ranks(ranks, *arguments, prepare=None, timeout=150):
    """`ep-moe ARGUMENTS` on several ranks, with the result that `on_one_node` gives, but forked where that works."""
    return as_one(run_processes([ep_moe_call(*arguments, prepare=prepare)] * ranks, timeout=timeout))


def ep_moe_call(*arguments, prepare=None):
    """`ep-moe ARGUMENTS` as a call for `run_processes`. `prepare`, a module's function, runs first in that process."""
    return functools.partial(_main, [str(argument) for argument in arguments], prepare)


def _main(arguments, prepare):
    if prepare:
        prepare()
    sys.argv = ["ep-moe", *arguments]
    main()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def stock_answers(name, prompts, max_new_tokens):
    """The greedy fp32 tokens of plain transformers, one prompt at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    answers = []
    for prompt in prompts:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        else:
            ids = tokenizer(prompt, return_tensors="pt").input_ids
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False)
        answers.append(out[0, ids.shape[1] :].tolist())
    return answers
