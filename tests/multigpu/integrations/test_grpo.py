"""Our GRPO trainer on 2 ranks. The oracle is TRL's own, on the stock model under DDP, given the same completions.

The quick case is in tests/multigpu/training/test_hf_trainer.py, whose ranks have already imported TRL.
"""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import ep_moe
from tests.marks import slow_on_cpu
from tests.multigpu.integrations.grpo_runs import (
    LARGEST,
    history,
    logged,
    model_of,
    prompts,
    resumed_run,
    trainer_of,
    watched,
)
from tests.tiny_models import END, byte_tokenizer, save_tiny_checkpoint
from tests.training.models import assert_equal, assert_match, fill_adapters, moved, weights_of

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("base"), "qwen3_moe")


def _stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def _trls_own(calls):
    import trl

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            prompts, _, done = calls.pop(0)
            assert prompts == prompt_ids
            return [list(each.token_ids) for each in done], None, None

    return Scripted


def _beside_trl(device, base, output, settings):
    import peft

    settings = dict(settings)
    given = {"train_dataset": prompts(32, settings.pop("chat", False))}
    if settings.pop("peft", False):
        given["peft_config"] = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"])
    # TRL replays nothing, so its steps on older rollouts are only those of exact mode.
    exact = "num_iterations" in settings or "steps_per_generation" in settings
    ours = trainer_of(ep_moe.from_pretrained(base, exact=exact), output, given=given, **settings)
    calls, before = watched(ours), weights_of(ours.model)
    ours.train()
    assert len({len(each.token_ids) for *_, done in calls for each in done}) > 1
    theirs = trainer_of(_stock(base), output, kind=_trls_own(calls), given=given, **settings)
    # accelerate would give DDP the card of the rank's number, which ranks that share one do not have.
    with mock.patch.dict(os.environ, ACCELERATE_BYPASS_DEVICE_MAP="true"):
        theirs.train()
    for name in ("loss", "grad_norm", "reward", "entropy", "kl", "aux_loss", "eval_loss", "eval_kl"):
        torch.testing.assert_close(logged(ours, name), logged(theirs, name), rtol=1e-3, atol=1e-5, msg=name)
    assert_match(moved(before, weights_of(ours.model)), moved(before, weights_of(theirs.model)), 1e-2)
    largest = max(logged(ours, LARGEST))
    assert largest == 0 if exact else 0 < largest < 1e-4  # so the Engine had the new weights each time


_EVERYTHING = {
    "beta": 0.5,
    "temperature": 0.7,
    "num_iterations": 2,
    "entropy_coef": 0.1,
    "router_aux_loss_coef": 0.1,
    "eval_strategy": "steps",
    "eval_steps": 3,
}


@pytest.mark.parametrize(
    "settings",
    [
        slow_on_cpu(_EVERYTHING),
        pytest.param({"chat": True, "gradient_accumulation_steps": 2, "top_k": 50, "loss_type": "grpo"}, marks=slow),
        pytest.param({"peft": True, "beta": 0.5, "steps_per_generation": 2}, marks=slow),
        pytest.param({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, marks=slow),
        pytest.param({"mask_truncated_completions": True, "pad_to_multiple_of": 8, "beta": 0.5}, marks=slow),
        pytest.param({"top_entropy_quantile": 0.5, "off_policy_mask_threshold": 0.01, "temperature": 2.0}, marks=slow),
    ],
    ids=str,
)
def test_it_takes_the_steps_of_trls_own_trainer(run_ranks, base, tmp_path, settings):
    run_ranks(2, _beside_trl, base, tmp_path, settings)


@pytest.mark.parametrize(
    ("adapters", "step", "settings"),
    [
        pytest.param(True, 3, {"max_steps": 5, "num_iterations": 2}, marks=slow),  # then a new epoch
        slow_on_cpu(True, 1, {"max_steps": 3, "exact": True, "bf16": True, "temperature": 0.7}),
        pytest.param(False, 3, {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 2}, marks=slow),
        pytest.param(
            False, 2, {"max_steps": 5, "steps_per_generation": 1, "gradient_accumulation_steps": 3}, marks=slow
        ),
    ],
    ids=str,
)
def test_a_resumed_run_continues_exactly(run_ranks, base, tmp_path, adapters, step, settings):
    first, second = run_ranks(2, resumed_run, base, tmp_path, adapters, step, settings)
    assert len({*first, *second}) == len(first + second) > 0


def _learn(device, base, output, adapters, options):
    def run(seed, steps):
        settings = {"per_device_train_batch_size": 16, "num_generations": 8, "seed": seed}
        settings |= {"learning_rate": 0.1 if adapters else 0.02, "lr_scheduler_type": "constant", "bf16": True}
        trainer = trainer_of(model_of(base, adapters, **options), output, max_steps=steps, **settings)
        trainer.train()
        return trainer

    first, second = run(1, 12), run(1, 12)
    rewards = logged(first, "reward")
    assert rewards[0] < 0.3 and min(rewards[-2:]) > (1 if adapters else 5), rewards  # adapters leave the head as it is
    assert history(first) == history(second)
    assert_equal(weights_of(first.model), weights_of(second.model))
    assert logged(run(2, 1), "reward") != rewards[:1]
    return rewards, logged(first, LARGEST)


@slow
@pytest.mark.parametrize(
    ("adapters", "options"), [(False, {}), (True, {"exact": True, "dtype": torch.bfloat16})], ids=["full", "exact-lora"]
)
def test_the_reward_rises_and_a_second_run_repeats_it(run_ranks, base, tmp_path, adapters, options):
    (rewards, differences), _ = run_ranks(2, _learn, base, tmp_path, adapters, options)
    print(rewards, differences)
    assert len(differences) == 12 and (not any(differences) if options else all(differences))


def _replayed(device, base, output):
    """The trainer's routers are turned round after the rollouts, so it takes the Engine's experts only by replay."""
    from ep_moe.moe.module_state import trackers_of

    settings = {"steps_per_generation": 2, "pad_to_multiple_of": 8, "max_steps": 2, "learning_rate": 0.0}
    trainer = trainer_of(ep_moe.from_pretrained(base), output, **settings)
    calls, seen = watched(trainer), []

    def turn_round(completions, **unused):
        with torch.no_grad():
            for layer in trainer.model.model.layers:
                layer.mlp.gate.weight.neg_()
        return [0.0] * len(completions)

    def note(model, args, inputs, output):
        if torch.is_grad_enabled():
            ids = torch.stack([tracker.calls[0].ids for tracker in trackers_of(model)], 1).cpu()
            starts = (inputs["position_ids"][0] == 0).nonzero()[1:, 0].tolist()
            seen.extend(zip(inputs["input_ids"][0].tensor_split(starts), ids.tensor_split(starts), strict=True))

    trainer.reward_funcs[0] = turn_round
    trainer.model.register_forward_hook(note, with_kwargs=True)
    trainer.train()
    [(_, _, done)] = calls
    expected = {(*each.prompt_token_ids, *each.token_ids): each.routing.transpose(0, 1).long() for each in done}
    assert len(seen) == len(done) and [tuple(tokens.tolist()) for tokens, _ in seen] != list(expected)
    for tokens, ids in seen:
        assert torch.equal(ids[:-1].sort().values, expected[tuple(tokens.tolist())][:-1].sort().values)


@pytest.mark.slow_on_cpu
def test_each_row_takes_the_experts_of_its_rollout(run_ranks, base, tmp_path):
    run_ranks(2, _replayed, base, tmp_path)


def _with_learnt_adapters(device, base, output):
    """Their reference is the model as it came, which TRL would load without them."""
    model = model_of(base, True)
    fill_adapters(model)
    trainer = trainer_of(model, output, beta=0.1, max_steps=2)
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first < 1e-9 and second > 1e-4


@slow
def test_the_reference_keeps_the_adapters_that_the_model_came_with(run_ranks, base, tmp_path):
    run_ranks(2, _with_learnt_adapters, base, tmp_path)


def _with_tools(device, base, output, as_environment):
    """Only rank 1 calls the tool, for the rows whose first token is even. A parser stands in for the model's skill."""
    import trl

    class Adder:
        def reset(self, **unused):
            return "!"

        def add(self, a: int) -> int:
            """Adds one.

            Args:
                a: A number.
            """
            return a + 1

    def parse(tokenizer, ids, prefix, tools):
        message = {"role": "assistant", "content": tokenizer.decode(ids)}
        if dist.get_rank() == 1 and ids[0] % 2 == 0 and "<tool_response>" not in tokenizer.decode(prefix):
            message["tool_calls"] = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
        return message

    tokenizer = byte_tokenizer((Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text())
    given = {"processing_class": tokenizer, "train_dataset": prompts(8, chat=True)}
    given |= {"environment_factory": Adder} if as_environment else {"tools": [Adder().add]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trl.trainer.grpo_trainer.parse_response", parse)
        trainer = trainer_of(ep_moe.from_pretrained(base), output, given=given, max_completion_length=200, max_steps=2)
        calls, batches, compute_loss = watched(trainer), [], trainer.compute_loss
        trainer.compute_loss = lambda model, batch, **options: batches.append(batch) or compute_loss(model, batch)
        trainer.train()
    assert all(0 < share < 0.5 + 1e-6 for share in logged(trainer, "tools/call_frequency"))
    assert len(calls) == 4 and (len(calls[1][0]) > 0) == (dist.get_rank() == 1)
    assert 0 < max(logged(trainer, LARGEST)) < 1e-4
    for batch in batches:  # every token but a row's last has its experts, also after the tool's answer
        lengths = batch["prompt_mask"].sum(1) + batch["completion_mask"].sum(1)
        assert ((batch["routing"] >= 0).all(3).all(2).sum(1) >= lengths.cpu() - 1).all()


@slow
@pytest.mark.parametrize("as_environment", [False, True])
def test_a_rank_without_tool_calls_serves_the_turns_of_the_others(run_ranks, base, tmp_path, as_environment):
    run_ranks(2, _with_tools, base, tmp_path, as_environment)


def _sampling_and_refusals(device, base, output):
    import datasets

    extra = {"min_new_tokens": 3, "suppress_tokens": list(range(128)), "presence_penalty": 0.5}
    settings = {"temperature": 0.5, "top_k": 9, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.5}
    options = {"max_steps": 1, "generation_kwargs": extra, "model_init_kwargs": {"dtype": "bfloat16"}}
    trainer = trainer_of(str(base), output, given={"processing_class": None}, **options, **settings)
    calls = watched(trainer)
    trainer.train()
    [(_, (params, *_), done)] = calls
    assert {name: getattr(params, name) for name in settings} == settings and trainer.model.dtype == torch.bfloat16
    assert END in params.stop_token_ids and params.presence_penalty == 0.5
    assert all(3 <= len(each.token_ids) <= 6 and min(each.token_ids) >= 128 for each in done)
    assert trainer.evaluate()["eval_reward"] == trainer.evaluate()["eval_reward"]
    with pytest.raises(RuntimeError, match="sleep"):
        trainer.engine.step()

    picture = [{"role": "user", "content": [{"type": "image" if dist.get_rank() else "text", "text": "a"}]}]
    with pytest.raises(ValueError, match="type 'image'"):
        trainer.evaluate(datasets.Dataset.from_dict({"prompt": [picture] * 2}))
    with pytest.raises(ValueError, match="2045 tokens and max_completion_length is 6"):
        trainer.evaluate(datasets.Dataset.from_dict({"prompt": ["a", "a" * 2045]}))
    with pytest.raises(ValueError, match="sync_ref_model"):
        trainer_of(trainer.model, output, beta=0.1, sync_ref_model=True)
    trainer = trainer_of(ep_moe.from_pretrained(base), output, gradient_checkpointing_kwargs={"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant"):
        trainer.train()
    whole = trainer_of(_stock(base), output, max_steps=1)
    whole.train()
    assert max(logged(whole, LARGEST)) < 1e-4


@slow
def test_sampling_settings_reach_the_engine_and_bad_data_fails_on_all_ranks(run_ranks, base, tmp_path):
    run_ranks(2, _sampling_and_refusals, base, tmp_path)
