"""transformers' language models, shrunk from their default configs."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
from transformers.models.auto import modeling_auto  # noqa: E402

AUTO = {"causal": transformers.AutoModelForCausalLM, "seq2seq": transformers.AutoModelForSeq2SeqLM}
ARCHITECTURES = [
    *(("causal", name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    *(("seq2seq", name) for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
]
SIZES = {
    300: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    128: "intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim dff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm dim_ff",
    64: "hidden_size d_model n_embd n_embed emb_dim embedding_size word_embed_proj_dim lru_width "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size attention_hidden_size input_embedding_size output_embedding_size "
    "moe_shared_expert_intermediate_size",
    32: "mamba_d_head kv_lora_rank q_lora_rank o_lora_rank",
    16: "head_dim d_kv d_head dim_head v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim "
    "kv_channels global_head_dim linear_key_head_dim linear_value_head_dim index_head_dim "
    "hidden_size_per_layer_input mamba_d_state ssm_state_size state_size mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mamba_n_heads linear_num_key_heads "
    "linear_num_value_heads index_n_heads zero_expert_num",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_encoder_layers num_decoder_layers num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups first_k_dense_replace pad_token_id bos_token_id eos_token_id "
    "decoder_start_token_id",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
UNSET = ["num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "head_dim"]
MORE_LAYERS = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
OWN_SIZES = {
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": MORE_LAYERS,
    "zamba2": {"n_mamba_heads": 8, "mamba_headdim": 16, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(settings):
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        unset = value is None and (name in UNSET or "token_id" in name)
        if isinstance(value, dict):
            value = shrunk(value)
        elif name in SIZE_OF and (type(value) is int or unset):
            value = SIZE_OF[name]
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        if name not in ("qk_head_dim", "per_layer_config", "transformers_version"):
            small[name] = value
    return small


def tiny_model(name, kind="causal", **options):
    default = transformers.AutoConfig.for_model(name)
    config = type(default).from_dict(shrunk(default.to_dict()) | OWN_SIZES.get(name, {}) | options)
    with torch.device("meta"):
        count = sum(each.numel() for each in AUTO[kind].from_config(config).parameters())
    if count > 5e7:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    return AUTO[kind].from_config(config, dtype=options.get("dtype", torch.float32)).eval()


@torch.no_grad()
def logits(model, device=None):
    ids = torch.tensor([[5, 9, 200, 17, 44, 3, 101, 60]], device=device or model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    return model(input_ids=ids, use_cache=False, **decoder).logits
