"""GRPO runs of a tiny model on a rule-made task: to write digits."""

import random

import torch
import transformers

import ep_moe
from tests.cli.commands import CHAT_TEMPLATE
from tests.tiny_models import byte_tokenizer
from tests.training.models import assert_equal, weights_of

LARGEST = "sampling/sampling_logp_difference/max"


def digits(completions, trainer_state, **unused):
    torch.manual_seed(trainer_state.global_step)  # so that two trainers shuffle the rows alike
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(map(str.isdigit, text)) + sum(map(ord, text)) % 7 / 70 for text in texts]


def prompts(count, chat=False):
    import datasets

    draw = random.Random(count)
    texts = ["".join(draw.choices("abcdefgh ", k=draw.randint(2, 12))) for _ in range(count)]
    return datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": t}] if chat else t for t in texts]})


def trainer_of(model, output, *, kind=None, given=None, **settings):
    """`given` are the trainer's own arguments, and `settings` those of its config."""
    import trl

    settings = {
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # or rounding would decide the sign of a full step
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    } | settings
    given = {"reward_funcs": digits, "train_dataset": prompts(32), "eval_dataset": prompts(2)} | (given or {})
    given.setdefault("processing_class", byte_tokenizer(CHAT_TEMPLATE))
    if kind is None:
        kind = ep_moe.integrations.trl.GRPOTrainer
        given.setdefault("engine_options", {"cache_tokens": 4096, "max_seq_len": 2048})
    trainer = kind(model, args=trl.GRPOConfig(str(output), **settings), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, name):
    return [log[name] for log in trainer.state.log_history if name in log]


def history(trainer):
    """All that a second run must repeat."""
    return [
        {name: value for name, value in log.items() if not any(word in name for word in ("time", "second", "train_"))}
        for log in trainer.state.log_history
    ]


def watched(trainer):
    """The list that gets the prompts, the parameters and the completions of each call of the Engine."""
    calls, generate = [], trainer.engine.generate

    def watch(prompts, params):
        calls.append((prompts, params, generate(prompts, params)))
        return calls[-1][2]

    trainer.engine.generate = watch
    return calls


def model_of(base, adapters, **options):
    torch.manual_seed(0)
    model = ep_moe.from_pretrained(base, **options)
    return ep_moe.add_lora(model, 4, targets="all") if adapters else model


def resumed_run(device, base, output, adapters, step, settings):
    def run(resume):
        trainer = trainer_of(
            model_of(base, adapters, **options), output, given={"train_dataset": prompts(4)}, **settings
        )
        calls = watched(trainer)
        trainer.train(resume_from_checkpoint=resume)
        return history(trainer), weights_of(trainer.model), [each.seed for _, params, _ in calls for each in params]

    settings = {"beta": 0.1, "save_strategy": "steps", "save_steps": step} | settings
    options = {"exact": True, "dtype": torch.bfloat16} if settings.pop("exact", False) else {}
    (log, weights, seeds), (resumed_log, resumed, _) = run(None), run(str(output / f"checkpoint-{step}"))
    assert resumed_log == log and log[0]["kl"] < 1e-9 < log[1]["kl"]
    assert_equal(resumed, weights)
    assert not options or {entry[LARGEST] for entry in log if LARGEST in entry} == {0}
    return seeds
