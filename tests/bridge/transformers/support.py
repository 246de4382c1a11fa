"""Tiny models of every type that `patch` knows, and a way to hold two runs of `generate` together."""

import torch
import transformers

from bench.models import weights
from tests.support import DEVICE

_COMMON = dict(vocab_size=96, hidden_size=64, intermediate_size=64, moe_intermediate_size=32, num_hidden_layers=2)
_COMMON |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=None, num_attention_heads=2, num_key_value_heads=2)
_LATENT = dict(kv_lora_rank=32, q_lora_rank=32, qk_nope_head_dim=32, v_head_dim=32, mlp_layer_types=["dense"] * 2)
_INDEXER = dict(index_topk=8, index_n_heads=32)
_KDA = dict(linear_num_heads=2)
_GDN = dict(linear_num_key_heads=1, linear_num_value_heads=2, layer_types=["linear_attention", "full_attention"])
_EXPERTS = dict(num_experts=2, num_experts_per_tok=2, shared_expert_intermediate_size=32)

MODELS = {
    "qwen3_5": ("Qwen3_5Text", _GDN),
    "qwen3_5_moe": ("Qwen3_5MoeText", _GDN | _EXPERTS),
    "qwen3_next": ("Qwen3Next", _GDN | _EXPERTS),
    "kimi_linear": ("KimiLinear", _LATENT | _KDA | dict(layer_types=["linear_attention", "full_attention"])),
    "glm5_next": (  # Its indexer comes first, where KDA's rounding cannot change what it picks.
        "Glm5NextText",
        _LATENT | _KDA | _INDEXER | dict(layer_types=["full_attention", "linear_attention"], index_kpool=2),
    ),
    "minimax_m3_vl": (
        "MiniMaxM3VLText",
        dict(layer_types=["full_attention", "minimax_m3_sparse"], mlp_layer_types=["dense"] * 2, index_n_heads=2)
        | dict(dense_intermediate_size=64, index_block_size=4, index_topk_blocks=3),
    ),
    "deepseek_v32": ("DeepseekV32", _LATENT | _INDEXER),
    "glm_moe_dsa": ("GlmMoeDsa", _LATENT | _INDEXER),
    "deepseek_v4": (
        "DeepseekV4",
        dict(layer_types=["compressed_sparse_attention"] * 2, mlp_layer_types=["moe"] * 2, num_key_value_heads=1)
        | dict(index_topk=3, q_lora_rank=32, o_lora_rank=16, o_groups=2, sliding_window=4, n_routed_experts=6),
    ),
}


def make(kind, dtype=torch.bfloat16, **changes):
    name, settings = MODELS[kind]
    config = getattr(transformers, f"{name}Config")(**_COMMON | settings | changes)
    if kind == "glm5_next":  # It comes only with its vision tower.
        vision = dict(depth=1, hidden_size=32, num_heads=2, out_hidden_size=64, projection_intermediate_size=32)
        config = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    weights.make_lifelike(model)
    return model.to(DEVICE).eval()


def prompts(padding=0):
    """Two, of which the second may start with padding."""
    ids = torch.randint(2, 96, (2, 21), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ids[1, :padding] = 0
    return dict(input_ids=ids, attention_mask=(ids > 0).long())


class Steering:
    """Notes the scores of each step. Given a leader's, it makes `generate` choose as that run did."""

    def __init__(self, leader=None):
        self.scores, self.leader = [], leader

    def __call__(self, ids, scores):
        self.scores.append(scores.clone())
        return self.leader.scores[len(self.scores) - 1].clone() if self.leader else scores

    def generate(self, model, inputs, tokens=3, **options):
        torch.manual_seed(0)
        options |= dict(logits_processor=[self], return_dict_in_generate=True, pad_token_id=0)
        return model.generate(**inputs, max_new_tokens=tokens, **options)

    @property
    def change(self):
        """The greatest of any score. Their spread is about 1."""
        return (torch.cat(self.scores) - torch.cat(self.leader.scores)).abs().max().item()
