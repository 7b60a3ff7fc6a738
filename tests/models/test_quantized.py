"""Block-FP8 safetensors and GGUF files, against transformers on the same rounded weights."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from typer.testing import CliRunner

from ep_moe import Engine, SamplingParams, shard_experts
from ep_moe.cli.main import app
from ep_moe.models.layers import PackedLinear
from tests.cli.commands import CHAT_TEMPLATE
from tests.kernels.quant.cases import normal, random_weight
from tests.models.quantized_files import gguf_model, q4_k_m, write_fp8, write_gguf
from tests.models.tiny import assert_greedy, engine_of, model_of, prompts_of
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")
SHORT = SamplingParams(temperature=0, max_tokens=4, logprobs=True)


def assert_runs_as(engine, model):
    assert_greedy(model, prompts_of(2), engine.generate(prompts_of(2), SHORT), SHORT.max_tokens)


def bytes_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(
    ("family", "one_by_one"),
    [("qwen3_moe", False), ("deepseek_v3", True), ("deepseek_v32", True), ("kimi_linear", True), ("glm5_next", True)],
)
def test_block_fp8_with_partial_blocks(tmp_path, device, family, one_by_one):
    model = model_of(family)
    engine = engine_of(write_fp8(model, tmp_path, (16, 32), one_by_one), device)
    assert_runs_as(engine, model)
    assert bytes_of(engine._model) < 0.6 * bytes_of(model)
    with pytest.raises(ValueError, match="quantised"):
        engine.update_weights(model)


@pytest.fixture(scope="module")
def fp8_tensors(tmp_path_factory):
    folder = write_fp8(model_of("olmoe"), tmp_path_factory.mktemp("fp8"))
    return (folder / "config.json").read_text(), load_file(folder / "model.safetensors")


def load_changed(fp8_tensors, folder, changes, **options):
    config, tensors = fp8_tensors
    (folder / "config.json").write_text(config)
    save_file(
        {name: value for name, value in (tensors | changes).items() if value is not None}, folder / "model.safetensors"
    )
    return Engine.from_pretrained(folder, cache_tokens=64, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_fp8_expert_gets_its_values(fp8_tensors, tmp_path, dtype):
    changes = {
        name: torch.full(tensor.shape, 0.5 if name.endswith("_scale_inv") else 2.0).to(tensor.dtype)
        for name, tensor in fp8_tensors[1].items()
        if ".experts." in name
    }
    for layer in load_changed(fp8_tensors, tmp_path, changes, dtype=dtype)._model.layers:
        for weight in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj):
            assert weight.shape[0] == 8
            assert (weight.dequantize() == 1).all()


UP = "model.layers.1.mlp.experts.1.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}_scale_inv": None}, f"lacks {UP}_scale_inv"),
        ({f"{UP}_scale_inv": torch.ones(2, 1)}, rf"{UP}_scale_inv has shape \[2, 1\]"),
        ({f"{UP}_scale_inv": torch.full((1, 1), torch.inf)}, f"{UP} cannot be read: scale_inv holds NaN"),
        ({UP: torch.ones(40, 48)}, f"holds {UP}_scale_inv, which belongs to no weight"),
        ({UP: torch.ones(40, 48), f"{UP}_scale_inv": None}, f"{UP} is plain"),
        ({UP: torch.ones(40, 48).to(torch.float8_e5m2), f"{UP}_scale_inv": None}, f"{UP} has dtype F8_E5M2"),
    ],
)
def test_a_wrong_fp8_tensor_is_named(fp8_tensors, tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        load_changed(fp8_tensors, tmp_path, changes)


def partly_plain(name):
    return {"token_embd": "F16", "blk.0.attn_k": "BF16", "blk.1.attn_q": "F32"}.get(name, "Q8_0")


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize(("type_of", "width"), [(q4_k_m, 256), (partly_plain, 32), (lambda name: "BF16", 32)])
def test_gguf(tmp_path, device, family, type_of, width):
    model = gguf_model(family, width)
    engine = engine_of(write_gguf(model, tmp_path / "model.gguf", type_of), device, dtype=torch.float32)
    assert_runs_as(engine, model)
    assert engine.tokenizer is None
    assert type_of is not q4_k_m or bytes_of(engine._model) < 0.17 * bytes_of(model)


def test_a_bad_gguf_file_is_refused_by_tensor(tmp_path):
    model, path = gguf_model("qwen3_moe"), tmp_path / "model.gguf"
    with pytest.raises(ValueError, match=r"blk\.1\.attn_v\.weight is Q5_0"):
        Engine.from_pretrained(write_gguf(model, path, lambda name: "Q5_0" if name == "blk.1.attn_v" else "Q8_0"))
    with pytest.raises(ValueError, match=r"lacks blk\.1\.ffn_up_exps\.weight"):
        Engine.from_pretrained(write_gguf(model, path, without="blk.1.ffn_up_exps"))
    whole = write_gguf(model, path).read_bytes()
    for size, cause in [
        (-100, r"truncated.*blk\.1\.ffn_up_exps\.weight"),
        (300, "truncated"),
        (2, "truncated"),
        (0, "truncated"),
    ]:
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=cause):
            Engine.from_pretrained(tmp_path / "cut.gguf")


def test_a_gguf_files_tokenizer_and_chat_template_serve_the_command(tmp_path):
    merges = [("Ġ", "t"), ("1", "2"), ("h", "e"), ("Ġt", "he")]
    symbols = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = transformers.Qwen2Tokenizer(
        {symbol: id for id, symbol in enumerate(symbols)}, merges, eos_token="<|im_end|>"
    )
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = CHAT_TEMPLATE
    model = gguf_model("qwen3_moe")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    path = write_gguf(model, tmp_path / "model.GGUF", tokenizer=tokenizer, splitter="qwen2")

    engine, text = Engine.from_pretrained(path, cache_tokens=64), "In the 12 cafe\u0301s<think>\n\n<|im_end|>"
    assert engine.tokenizer(text)["input_ids"] == tokenizer(text)["input_ids"]
    assert engine._vocabulary.decode(tokenizer(text)["input_ids"]) == "In the 12 cafés<think>\n\n"
    assert set(engine._vocabulary.end_tokens) == set(tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))

    command = ["generate", str(path), "hi", "--json", "--max-new-tokens", "3", "--dtype", "float32"]
    answer = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    prompt = tokenizer("user: hi\nbot:", return_tensors="pt").input_ids
    assert answer["token_ids"] == model.generate(prompt, max_new_tokens=3, do_sample=False)[0, -3:].tolist()


def test_granites_splitter_takes_digits_one_by_one():
    pytest.importorskip("gguf")
    from ep_moe.models.loading.gguf_file import vocabulary_of

    tokens = ["1", "2", "12", "Ġ", "ĠĠ"]
    metadata = {"model": "gpt2", "tokens": tokens, "token_type": [1] * 5, "merges": ["1 2", "Ġ Ġ"]}
    for splitter, expected in (("gpt-2", [3, 3, 2]), ("refact", [4, 0, 1])):
        given = {f"tokenizer.ggml.{key}": value for key, value in (metadata | {"pre": splitter}).items()}
        assert vocabulary_of(given, 5, None).encode("text", "  12") == expected


def test_a_packed_head_keeps_its_logits_in_fp32(any_device):
    weight, _ = random_weight("Q8_0", 40, 64, device=any_device)
    x = normal(3, 64, device=any_device, dtype=torch.float16)
    assert_near(PackedLinear([weight], None)(x, wide=True), x.double() @ weight.dequantize(x.dtype).double().T)


def test_shard_experts_refuses_quantised_experts(fp8_tensors, tmp_path):
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts is quantised"):
        shard_experts(load_changed(fp8_tensors, tmp_path, {})._model)
