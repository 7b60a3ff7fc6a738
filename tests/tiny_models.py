"""Small transformers models with seeded random weights, in fp32 on the CPU. They need no download.

Each has 8 experts. Widths differ from each other, so that a swapped axis cannot go unnoticed.
"""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # trained, and so only for slow tests
VOCAB = 257  # a token for each byte, and END
END = 256

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_FAMILIES = {
    "granitemoe": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16},
    # A dense first layer, a shared expert, grouped sigmoid routing with fp32 weights.
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 32,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
    # Transposed and interleaved weights, with biases.
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16, "sliding_window": 4},
    # A gate that the kernels cannot fuse.
    "mixtral": {"num_local_experts": 8, "hidden_act": "mish"},
}
FAMILIES = tuple(_FAMILIES)


def tiny_config(family, **overrides):
    return transformers.AutoConfig.for_model(family, **(_COMMON | _FAMILIES.get(family, {}) | overrides))


def tiny_model(family, experts_implementation="eager", **overrides):
    """The same weights on every call and every rank."""
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, **overrides), dtype=torch.float32, experts_implementation=experts_implementation
    )
    return randomize(model).eval()


@torch.no_grad()
def randomize(module, seed=0):
    """Give every parameter values that matter: transformers' own start with zero biases and faint experts."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(1 + 0.1 * noise if "norm" in name else 0.15 * noise)
    return module


def byte_tokenizer(chat_template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=chat_template
    )


def save_tiny_checkpoint(folder, family="granitemoe", chat_template=None):
    """A folder that `from_pretrained` loads. One token in sixteen ends an answer, so answers differ in length."""
    model = tiny_model(family)
    model.generation_config.eos_token_id = [END, *range(5, END, 16)]
    model.save_pretrained(folder)
    byte_tokenizer(chat_template).save_pretrained(folder)
    return folder
