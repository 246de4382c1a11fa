"""The benchmark's models. The layers that we serve have their real shapes; all else is cut down."""

import dataclasses
from typing import Any, Literal

type Settings = dict[str, Any]
type Mode = Literal["off", "on", "broken", "audited", "soak"]
"""The plugin off or on; or on with a planted fault, with each call checked against the engine's, or in long traffic."""

ENGINES = dict(sglang="SGLang", vllm="vLLM")

VOCABULARY = 10240
BATCHES = 1, 32
_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=1024,
    intermediate_size=1024,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    dtype="bfloat16",
    max_position_embeddings=2**18,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to run a model."""

    context: int
    """Tokens in each request while a step is timed."""
    hooks: tuple[str, ...]
    """Those that must serve."""
    settings: Settings = dataclasses.field(default_factory=dict)
    """The engine's arguments that turn it on."""


@dataclasses.dataclass(frozen=True)
class Model:
    shape: str
    config: Settings
    variants: dict[str, Variant]
    prompts: tuple[int, ...]
    """The lengths of the prompts whose outputs are compared."""
    checks: tuple[Mode, ...] = ("audited",)
    """The modes that it runs in, beside off and on. Outputs must agree if "broken" is among them.

    In the others, ties among scores, and routing, let equally right kernels give other outputs.
    """
    needs: tuple[str, ...] = ()
    """Packages that nothing can stand in for."""
    settings: Settings = dataclasses.field(default_factory=dict)
    without_fa3: Settings = dataclasses.field(default_factory=dict)
    """Arguments that avoid FlashAttention 3, SGLang's default on Hopper, where that is not installed."""
    families: str = "1"
    """The plugin's setting."""
    engine: str = "sglang"


_CHAINS = dict(speculative_algorithm="NGRAM", speculative_num_draft_tokens=4, speculative_ngram_max_bfs_breadth=1)
_TREES = _CHAINS | dict(speculative_num_draft_tokens=12, speculative_ngram_max_bfs_breadth=4)
_LATENT_ATTENTION = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)


def _linear(gate: str, *hooks: str, **settings: Any) -> Variant:
    return Variant(1024, (f"{gate}.prefill", *hooks), settings)


_KIMI = Model(
    shape="6 KDA layers of 12 heads and 2 latent-attention layers",
    config=_COMMON
    | _LATENT_ATTENTION
    | dict(architectures=["KimiLinearForCausalLM"], model_type="kimi_linear", num_hidden_layers=8)
    | dict(num_attention_heads=16, num_key_value_heads=16, head_dim=128, q_lora_rank=None, mla_use_nope=True)
    | dict(first_k_dense_replace=8, num_experts=4, num_experts_per_token=2, moe_intermediate_size=128)
    | dict(num_shared_experts=1, model_max_length=2**18)
    | dict(
        linear_attn_config=dict(
            kda_layers=[1, 2, 3, 5, 6, 7], full_attn_layers=[4, 8], head_dim=128, num_heads=12, short_conv_kernel_size=4
        )
    ),
    variants={
        "decode": _linear("kda", "kda.decode"),
        "snapshots": _linear("kda", "kda.verify", "kda.commit_snapshots", **_CHAINS),
        "ring": _linear("kda", "kda.verify", "kda.commit_ring", **_CHAINS, enable_linear_replayssm_spec=True),
        "trees": _linear("kda", "kda.verify", "kda.commit_snapshots", **_TREES),
    },
    prompts=(5, 250, 700, 1001),
    checks=("broken",),
    settings=dict(max_mamba_cache_size=8 * max(BATCHES)),
    without_fa3=dict(attention_backend="triton"),
)

_QWEN = dataclasses.replace(
    _KIMI,
    shape="6 gated delta nets of 32 value heads and 16 key heads, and 2 attention layers",
    config=_COMMON
    | dict(architectures=["Qwen3_5ForCausalLM"], model_type="qwen3_5_text", num_hidden_layers=8)
    | dict(num_attention_heads=8, num_key_value_heads=1, head_dim=256, full_attention_interval=4)
    | dict(linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128)
    | dict(linear_conv_kernel_dim=4, partial_rotary_factor=0.25)
    | dict(rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25)),
    variants={
        "decode": _linear("gdn", "gdn.decode"),
        "chains": _linear("gdn", "gdn.verify", "gdn.commit_ring", **_CHAINS),
        "trees": _linear("gdn", "gdn.verify", "kda.commit_snapshots", **_TREES),
    },
)

_MINIMAX_INDEXER = Model(
    shape="7 sparse layers and a dense one, of 16 query heads and 1 index head",
    config=_COMMON
    | dict(architectures=["MiniMaxM3SparseForCausalLM"], model_type="mixtral", num_hidden_layers=8)
    | dict(num_attention_heads=16, num_key_value_heads=1, head_dim=128, rotary_dim=64, rope_theta=5e6)
    | dict(use_qk_norm=True, qk_norm_type="per_head", use_gemma_norm=True, sliding_window=None)
    | dict(moe_layer_freq=[0] * 8, dense_intermediate_size=1024, num_local_experts=4)
    | dict(swiglu_alpha=1.702, swiglu_limit=7.0)
    | dict(
        sparse_attention_config=dict(
            sparse_attention_freq=[0] + [1] * 7,
            sparse_disable_index_value=[0] + [1] * 7,
            sparse_index_dim=128,
            sparse_num_index_heads=1,
            sparse_block_size=128,
            sparse_topk_blocks=16,
            sparse_init_block=0,
            sparse_local_block=1,
        )
    ),
    variants={
        "decode": Variant(32768, ("minimax.decode", "minimax.prefill")),
        "verify": Variant(32768, ("minimax.verify", "minimax.prefill"), _CHAINS),
    },
    prompts=(300, 4500, 7001, 12000),
    checks=("broken",),
    without_fa3=dict(attention_backend="triton", page_size=128),
    families="minimax",
)
_MINIMAX = dataclasses.replace(
    _MINIMAX_INDEXER,
    variants={
        name: dataclasses.replace(x, hooks=(*x.hooks, "attention.blocks_prefill", "attention.blocks_decode"))
        for name, x in _MINIMAX_INDEXER.variants.items()
    },
    checks=("audited",),
    families="1",
)

_V4_FAMILY = (
    _COMMON
    | dict(architectures=["DeepseekV4ForCausalLM"], num_attention_heads=64, num_key_value_heads=1, head_dim=512)
    | dict(qk_nope_head_dim=448, qk_rope_head_dim=64, v_head_dim=512, q_lora_rank=1024, o_lora_rank=128, o_groups=8)
    | dict(index_head_dim=128, index_topk=512, window_size=128, sliding_window=128, compress_rope_theta=160000)
    | dict(n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1, moe_intermediate_size=256, n_group=1)
    | dict(
        topk_group=1, scoring_func="sqrtsoftplus", topk_method="noaux_tc", first_k_dense_replace=0, swiglu_limit=10.0
    )
    | dict(
        hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, num_hash_layers=0, num_nextn_predict_layers=1, rope_theta=10000
    )
    | dict(rope_scaling=dict(type="yarn", factor=4, original_max_position_embeddings=65536, beta_fast=32, beta_slow=1))
)
_V41_HOOKS = (
    *(f"indexer.{role}_{phase}" for role in ("dense", "source", "consumer") for phase in ("prefill", "decode")),
    "writer.store",
)
_V41 = Model(
    shape="its 8 indexer layers of 32 heads (3 dense, a source, 4 consumers) and 2 sliding-window layers",
    config=_V4_FAMILY
    | dict(model_type="deepseek_v41", num_hidden_layers=10, compress_ratios=[0, 0, 2, 2, 2, 1, 1, 1, 1, 1, 0])
    | dict(index_n_heads=32, kv_source_layer_ids=[2, 3, 4, 5], index_source_layer_ids=list(range(2, 10)))
    | dict(candidate_source_layer_id=5, candidate_topk_blocks=2048, candidate_block_size=8)
    | dict(dspark_block_size=5, dspark_markov_rank=256, dspark_noise_token_id=3, dspark_target_layer_ids=[7, 8, 9]),
    variants={
        "decode": Variant(131072, _V41_HOOKS),
        "verify": Variant(32768, _V41_HOOKS, dict(speculative_algorithm="DSPARK")),
    },
    prompts=(300, 4500, 20001, 30000),
    needs=("flash_mla", "deep_gemm"),
)

_V4 = Model(
    shape="2 indexed layers of 64 heads, and 2 without an indexer",
    config=_V4_FAMILY
    | dict(model_type="deepseek_v4", num_hidden_layers=4, compress_ratios=[0, 4, 128, 4], index_n_heads=64),
    variants={"decode": Variant(32768, ("fp8.compressed",))},
    prompts=(300, 4500, 12000),
    needs=("flash_mla", "deep_gemm"),
)


def _sparse_latent_model(index_heads: int, **config: Any) -> Model:
    return Model(
        shape=f"3 indexed layers of {index_heads} heads",
        config=_COMMON
        | _LATENT_ATTENTION
        | dict(num_hidden_layers=3, num_attention_heads=64, num_key_value_heads=64, q_lora_rank=1536, rope_theta=10000)
        | dict(
            index_n_heads=index_heads, index_head_dim=128, index_topk=2048, first_k_dense_replace=3, moe_layer_freq=1
        )
        | dict(n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1, moe_intermediate_size=256)
        | config,
        variants={"decode": Variant(16384, ("fp8.decode", "fp8.prefill"))},
        prompts=(300, 4500, 12000),
        needs=("flash_mla", "deep_gemm"),
        without_fa3=dict(dsa_prefill_backend="flashmla_sparse", dsa_decode_backend="flashmla_sparse"),
    )


_V32 = _sparse_latent_model(64, architectures=["DeepseekV32ForCausalLM"], model_type="deepseek_v32")
_V32_RANK = dataclasses.replace(
    _V32,
    shape=f"{_V32.shape}, with the 16 attention heads of one rank in eight",
    config=_V32.config | dict(num_attention_heads=16, num_key_value_heads=16),
    variants={"decode": Variant(16384, ("fp8.decode", "fp8.prefill", "attention.bf16"))},
)

_GLM = _sparse_latent_model(
    32, architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa", indexer_rope_interleave=True
)


_WHOLE_KIMI = dataclasses.replace(
    _KIMI,
    shape=_KIMI.shape.replace("12 heads", "32 heads"),
    config=_KIMI.config | dict(linear_attn_config=_KIMI.config["linear_attn_config"] | dict(num_heads=32)),
)
"""With 12 heads vLLM's own kernels fault on a misaligned address."""


def _in_vllm(model: Model, context: int, hook: str, hook_with_drafts: str | None = None) -> Model:
    """Its prefix cache has blocks of up to a few thousand tokens."""
    variants = {"decode": Variant(context, (hook,))}
    if hook_with_drafts:
        drafts = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=1)
        variants["chains"] = Variant(context, (hook_with_drafts,), dict(speculative_config=drafts))
    return Model(model.shape, model.config, variants, (9, 700, 3001, 7000), model.checks, engine="vllm")


MODELS = {
    "kimi-linear": _KIMI,
    "qwen3.5": _QWEN,
    "minimax-m3": _MINIMAX,
    "minimax-m3-indexer": _MINIMAX_INDEXER,
    "deepseek-v4.1": _V41,
    "deepseek-v4": _V4,
    "deepseek-v3.2": _V32,
    "deepseek-v3.2-tp8": _V32_RANK,
    "glm-5": _GLM,
    "vllm-kimi-linear": _in_vllm(_WHOLE_KIMI, 8192, "kda.layer", "kda.layer"),
    "vllm-qwen3.5": _in_vllm(_QWEN, 8192, "gdn.layer", "gdn.layer_with_norm"),
    "vllm-deepseek-v3.2": _in_vllm(_V32, 16384, "fp8.indexer"),
    "vllm-glm-5": _in_vllm(_GLM, 16384, "fp8.indexer"),
}
