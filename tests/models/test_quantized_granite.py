"""The trained Granite model keeps its perplexity when it is quantised."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from ep_moe import Engine
from ep_moe.attention import MetadataBuilder
from ep_moe.kernels.quant import operators
from ep_moe.models.attention import StepContext
from tests.kernels.quant.cases import rounded_to_fp8
from tests.models.quantized_files import write_fp8, write_gguf
from tests.tiny_models import GRANITE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

TEXT, TOKENS = topics["objects"] + topics["naming"], 2048  # from the Python language reference


@torch.no_grad()
def perplexity(name):
    engine = Engine.from_pretrained(name, cache_tokens=64)
    model, device = engine._model, engine._model.norm.weight.device
    tokens = torch.tensor(engine.tokenizer(TEXT)["input_ids"][: TOKENS + 1], device=device)
    batch = MetadataBuilder(1, TOKENS, max_num_seqs=1, max_model_len=TOKENS, device=device).build(
        [TOKENS], [TOKENS], [[0]]
    )
    caches, rows = model.new_caches(1, TOKENS, 1), torch.arange(TOKENS, device=device)
    logits, _ = model(tokens[:-1], caches, StepContext(batch, None), rows)
    assert model.norm.weight.dtype == torch.bfloat16
    return torch.nn.functional.cross_entropy(logits, tokens[1:]).exp().item(), tokens.tolist()


@pytest.fixture(scope="module")
def in_bf16():
    return perplexity(GRANITE)


@pytest.mark.parametrize("format", ["Q8_0", "FP8", "FP8 with FP8 activations"])
def test_perplexity_is_within_2_percent_of_bf16(tmp_path, monkeypatch, in_bf16, format):
    if format.endswith("activations"):  # what Hopper does by itself, on any machine
        multiply = operators.multiply
        monkeypatch.setattr(operators, "multiply", lambda x, *rest: multiply(rounded_to_fp8(x).to(x.dtype), *rest))
    model, tokenizer = (
        auto.from_pretrained(GRANITE) for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    if format != "Q8_0":
        tokenizer.save_pretrained(path := write_fp8(model, tmp_path))
    else:
        path = write_gguf(model, tmp_path / "granite.gguf", tokenizer=tokenizer)
    del model
    found, tokens = perplexity(path)
    print(f"perplexity {found:.4f} in {format}, {in_bf16[0]:.4f} in bf16")
    assert tokens == in_bf16[1]
    assert found == pytest.approx(in_bf16[0], rel=0.02)
