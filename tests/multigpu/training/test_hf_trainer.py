"""transformers' and TRL's trainers on a split model, against the same trainer on the stock model in one process."""

import inspect
import random

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import ep_moe
from ep_moe.training.hf_trainer import _ForSplitModel
from tests.marks import slow_on_cpu
from tests.multigpu.integrations.grpo_runs import resumed_run
from tests.tiny_models import byte_tokenizer, save_tiny_checkpoint
from tests.training.models import assert_equal, assert_match, batch, moved, weights_of

STEPS, BATCH = 4, 8


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("base"), "qwen3_moe")


def _records(kind, count):
    """Of many lengths, so that each rank and each micro-batch has another number of labels."""
    draw = random.Random(count)

    def text():
        return "".join(draw.choices("abcdefgh ", k=draw.randint(2, 20)))

    if kind == "plain":
        rows = byte_tokenizer()([text() + text() for _ in range(count)])["input_ids"]
        return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in rows]
    names = ("prompt", "chosen", "rejected") if kind == "dpo" else ("prompt", "completion")
    return [{name: text() for name in names} for _ in range(count)]


def _trainer(kind, model, output, world, extra=None, **settings):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    settings = {
        "output_dir": str(output),
        "use_cpu": model.device.type == "cpu",
        "bf16": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4 // world if kind == "plain" else 2,  # TRL takes each rank's own mean
        "gradient_accumulation_steps": BATCH // 2 // world,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # or rounding would decide the sign of a full step
        "max_grad_norm": 0.05,
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "disable_tqdm": True,
    } | settings
    data = {"train_dataset": _records(kind, 3 * STEPS * BATCH), "eval_dataset": _records(kind, 4)}
    given = {"model": model, "processing_class": tokenizer, **(extra or {})}
    if kind == "plain":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(
            args=transformers.TrainingArguments(**settings), data_collator=collator, **data, **given
        )
    import datasets
    import trl

    data = {name: datasets.Dataset.from_list(rows) for name, rows in data.items()}
    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if kind == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    return trainer(args=config(**settings), **data, **given)


def _logged(trainer):
    names = ("loss", "grad_norm", "eval_loss")
    return {name: torch.tensor([log[name] for log in trainer.state.log_history if name in log]) for name in names}


def _stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def _one_process(kind, model, output, **settings):
    trainer = _trainer(kind, model, output, 1, save_strategy="no", **settings)
    trainer.train()
    return weights_of(model), _logged(trainer)


def _train_and_resume(device, kind, base, output, settings):
    def run(resume):
        extra = {"ref_model": ep_moe.from_pretrained(base)} if kind == "dpo" else None
        trainer = _trainer(kind, ep_moe.from_pretrained(base), output, dist.get_world_size(), extra, **settings)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    trainer = run(None)
    trainer.save_model()
    return weights_of(trainer.model), _logged(trainer), weights_of(run(str(output / "checkpoint-2")).model)


@pytest.mark.parametrize(
    ("kind", "world", "settings"),
    [
        slow_on_cpu("plain", 2, {}),
        ("sft", 2, {}),
        ("dpo", 2, {}),
        slow_on_cpu("plain", 2, {"label_smoothing_factor": 0.1}),
        slow_on_cpu("plain", 1, {}),
        slow_on_cpu("sft", 1, {}),
        slow_on_cpu("plain", 2, {"optim": "sgd", "learning_rate": 2.0, "max_grad_norm": 0}),
        slow_on_cpu("sft", 2, {"packing": True, "eval_packing": False, "max_length": 48}),
    ],
    ids=str,
)
def test_it_ends_with_one_process_weights_also_after_a_resume(run_ranks, base, tmp_path, kind, world, settings):
    expected, expected_log = _one_process(kind, _stock(base), tmp_path / "stock", **settings)
    before = weights_of(_stock(base))
    assert expected_log["grad_norm"].min() > 0.05
    for weights, log, resumed in run_ranks(world, _train_and_resume, kind, base, tmp_path / "split", settings):
        assert_match(log, expected_log, 1e-4)
        assert_match(moved(before, weights), moved(before, expected), 1e-3)
        assert_match(moved(before, resumed), moved(before, weights), 1e-4)
    assert_equal(weights_of(_stock(tmp_path / "split")), weights)
    assert_equal(weights_of(_stock(tmp_path / "split" / "checkpoint-4")), resumed)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "split").eos_token == "<end>"


def test_grpo_resumes_exactly_between_two_uses_of_its_rollouts(run_ranks, base, tmp_path):
    run_ranks(2, resumed_run, base, tmp_path, False, 1, {"max_steps": 3, "num_iterations": 2})


def _with_peft(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))


def _train_with_peft(device, base, output, adapters_first):
    model = ep_moe.parallelize(_with_peft(_stock(base))) if adapters_first else _with_peft(ep_moe.from_pretrained(base))
    trainer = _trainer("sft", model, output, 2, load_best_model_at_end=True, greater_is_better=True)
    trainer.train()
    trainer.save_model()
    return weights_of(model), trainer.state.best_global_step


@pytest.mark.parametrize("adapters_first", [False, slow_on_cpu(True)])
def test_pefts_adapters_train_and_the_best_ones_are_saved(run_ranks, base, tmp_path, adapters_first):
    stock = _with_peft(_stock(base))
    trainer = _trainer("sft", stock, tmp_path / "stock", 1, load_best_model_at_end=True, greater_is_better=True)
    trainer.train()
    (weights, best), _ = run_ranks(2, _train_with_peft, base, tmp_path / "split", adapters_first)
    assert best == trainer.state.best_global_step < STEPS
    assert_match(weights, weights_of(stock), 1e-3)
    assert_equal(weights_of(peft.PeftModel.from_pretrained(_stock(base), tmp_path / "split")), weights)


def _train_with_lora(device, base, output, resume):
    torch.manual_seed(0)
    model = ep_moe.add_lora(ep_moe.from_pretrained(base), 4, targets="all")
    trainer = _trainer("plain", model, output, dist.get_world_size())
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    model.save_pretrained(output / "again")
    if resume:
        other = ep_moe.add_lora(ep_moe.from_pretrained(base), 4, targets="all")
        with torch.no_grad():
            other.lm_head.weight.mul_(1.01)
        with pytest.raises(ValueError, match="other base weights"):
            _trainer("plain", other, output, dist.get_world_size()).train(resume_from_checkpoint=resume)
    return model(batch(0, device=device)).logits.detach().cpu()


def test_our_adapters_resume_on_another_number_of_ranks_and_peft_loads_them(run_ranks, base, tmp_path):
    logits, _ = run_ranks(2, _train_with_lora, base, tmp_path / "two", None)
    (resumed,) = run_ranks(1, _train_with_lora, base, tmp_path / "one", str(tmp_path / "two" / "checkpoint-2"))
    assert not torch.allclose(logits, _stock(base)(batch(0)).logits, atol=1e-2)
    assert_match({"logits": resumed}, {"logits": logits}, 1e-4)
    for folder in (tmp_path / "two", tmp_path / "two" / "again", tmp_path / "two" / "checkpoint-4"):
        loaded = peft.PeftModel.from_pretrained(_stock(base), folder)
        assert_match({"logits": loaded(batch(0)).logits}, {"logits": logits}, 1e-5)


def _with_trls_defaults(device, kind, base, output):
    trainer = _trainer(kind, ep_moe.from_pretrained(base), output, 2, bf16=True, save_strategy="no")
    trainer.train()
    return _logged(trainer)


@pytest.mark.parametrize("kind", ["dpo", slow_on_cpu("sft"), slow_on_cpu("plain")])
def test_under_bf16_autocast_and_with_trls_own_reference_model(run_ranks, base, tmp_path, kind):
    _, expected = _one_process(kind, _stock(base), tmp_path / "stock")
    log, _ = run_ranks(2, _with_trls_defaults, kind, base, tmp_path / "split")
    assert not torch.equal(log["loss"], expected["loss"])
    torch.testing.assert_close(log["loss"], expected["loss"], rtol=0.05, atol=0)


class _Counting(transformers.Trainer):
    saves = 0

    def _save(self, output_dir=None, state_dict=None):
        self.saves += 1
        self.model.save_pretrained(output_dir, state_dict=state_dict)


class _Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.device, self.scale = model, model.device, torch.nn.Parameter(torch.ones(()))


def _subclass_logits_and_refusals(device, base, output):
    model, computed = ep_moe.from_pretrained(base), []
    model.register_forward_hook(lambda _, args, out: computed.append(out.logits) if model.training else None)
    metrics = {"compute_metrics": lambda found: {"vocabulary": found.predictions.shape[2]}}
    _trainer("plain", model, output, 2, max_steps=2).train()  # its checkpoint must not outlive the next run's
    trainer = _trainer("plain", model, output, 2, metrics, save_only_model=True, max_steps=2)
    trainer.train()
    assert computed and all(logits.computed is None for logits in computed)
    assert trainer.evaluate()["eval_vocabulary"] == model.config.vocab_size
    with pytest.raises(FileNotFoundError, match="save_only_model"):
        trainer.train(resume_from_checkpoint=True)

    own = _Counting(model, trainer.args, eval_dataset=[])
    own.save_model(output / "own")
    assert own.saves == 1 and isinstance(own, _Counting) and type(own).__name__ == "_Counting"
    assert_equal(weights_of(_stock(output / "own")), weights_of(model))

    refused = {"auto_find_batch_size": True, "use_liger_kernel": True, "bf16_full_eval": True, "optim": "adafactor"}
    for name, value in refused.items():
        with pytest.raises(ValueError, match=name):
            _trainer("plain", model, output, 2, **{name: value}).train()
    with pytest.raises(ValueError, match="holds a model, to which"):
        _trainer("plain", ep_moe.add_lora(ep_moe.from_pretrained(base), 2), output, 2)
    adapted = ep_moe.add_lora(ep_moe.from_pretrained(base), 2, targets=["lm_head"])
    with pytest.raises(ValueError, match="lm_head"):
        _trainer("sft", adapted, output / "new", 2)
    adapted = ep_moe.add_lora(ep_moe.from_pretrained(base), 2)
    torch.nn.init.ones_(adapted.model.layers[1].mlp.experts.lora.down_b)
    with pytest.raises(ValueError, match="ref_model"):
        _trainer("dpo", adapted, output / "new", 2)
    with pytest.raises(ValueError, match="use one kind"):
        _trainer("dpo", _with_peft(adapted), output / "new", 2)
    with pytest.raises(TypeError, match="no place in an export"):
        _trainer("plain", _Wrapper(model), output / "new", 2)
    with pytest.raises(RuntimeError, match="every rank must"):
        trainer.save_model() if dist.get_rank() == 0 else model(batch(0, device=device))
    with pytest.raises(ValueError, match="model_init"):
        transformers.Trainer(model_init=lambda: model, args=trainer.args, eval_dataset=[])


def test_subclasses_work_logits_are_deferred_and_what_cannot_work_is_refused(run_ranks, base, tmp_path):
    run_ranks(2, _subclass_logits_and_refusals, base, tmp_path)


def _with_more_tokens(device, base, output, ours):
    torch.manual_seed(0)
    (model := _stock(base)).resize_token_embeddings(260, mean_resizing=False)
    model = ep_moe.add_lora(ep_moe.parallelize(model), 2) if ours else _with_peft(ep_moe.parallelize(model))
    _trainer("plain", model, output, 2).save_model()
    return model(torch.tensor([[259, 3]], device=device)).logits.detach().cpu()


@pytest.mark.parametrize("ours", [True, False])
def test_resized_embeddings_are_saved_with_adapters(run_ranks, base, tmp_path, ours):
    logits, _ = run_ranks(2, _with_more_tokens, base, tmp_path, ours)
    torch.manual_seed(1)
    (stock := _stock(base)).resize_token_embeddings(260, mean_resizing=False)
    loaded = peft.PeftModel.from_pretrained(stock, tmp_path)
    assert_match({"logits": loaded(torch.tensor([[259, 3]])).logits}, {"logits": logits})


def _save_pretrained(device, base, folder):
    model = ep_moe.from_pretrained(base)
    with pytest.raises(ValueError, match="max_shard_size"):
        model.save_pretrained(folder, max_shard_size="1GB")
    with pytest.raises(RuntimeError, match="every rank must"):
        model.save_pretrained(folder) if dist.get_rank() == 0 else model(torch.ones(1, 2, device=device).long())
    assert not folder.exists()
    dist.barrier()
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)


def test_save_pretrained_writes_the_whole_model(run_ranks, base, tmp_path):
    run_ranks(2, _save_pretrained, base, tmp_path / "saved")
    assert_equal(weights_of(_stock(tmp_path / "saved")), weights_of(_stock(base)))


def test_each_overridden_method_exists_with_our_parameters():
    for name, ours in inspect.getmembers(_ForSplitModel, inspect.isfunction):
        theirs = inspect.signature(getattr(transformers.Trainer, name)).parameters
        assert name == "create_optimizer" or list(theirs) == list(inspect.signature(ours).parameters), name


def test_trl_refuses_an_adapter_on_the_head_of_a_whole_model(base, tmp_path):
    pytest.importorskip("trl")
    model = ep_moe.add_lora(_stock(base), 2, targets=["lm_head"])
    with pytest.raises(ValueError, match="lm_head directly, so it would skip its adapter"):
        _trainer("sft", model, tmp_path, 1)
    assert _trainer("plain", model, tmp_path, 1).model is model  # it calls the head
    assert _trainer("sft", ep_moe.add_lora(_stock(base), 2, targets="all"), tmp_path, 1)
