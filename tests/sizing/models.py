"""The sizes in published models' config.json files. Keys that they omit are omitted here."""

import json
from pathlib import Path

# Small invented configs, each with what vLLM 0.35 made of it. `record_vllm.py` renews the answers.
with Path(__file__).with_name("vllm_plans.jsonl").open() as lines:
    RECORDED = [json.loads(line) for line in lines]


def dense(kind, layers, hidden, heads, kv_heads, width, vocab, length, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocab,
        "max_position_embeddings": length,
        **more,
    }


def gemma3(layers, hidden, width, **more):
    text = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    rope = {"factor": 8.0, "rope_type": "linear"}
    return {
        "model_type": "gemma3",
        "text_config": {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": rope}
        | text
        | more,
        "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27},
    }


def gpt_oss(layers, experts):
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return dense("gpt_oss", layers, 2880, 64, 8, 2880, 201088, 131072) | {
        "num_local_experts": experts,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": spared},
    }


def experts(key, count, width, **more):
    return {key: count, "moe_intermediate_size": width, **more}


TIED = {"tie_word_embeddings": True}
LLAMA3_FACTORS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = {"rope_scaling": {"rope_type": "llama3", **LLAMA3_FACTORS}}
UNUSED_WINDOW = {"sliding_window": 131072, "use_sliding_window": False}

LLAMA_8B = dense("llama", 32, 4096, 32, 8, 14336, 128256, 131072, **LLAMA3)
LLAMA_70B = dense("llama", 80, 8192, 64, 8, 28672, 128256, 131072, **LLAMA3)
QWEN_7B = dense("qwen2", 28, 3584, 28, 4, 18944, 152064, 32768, **UNUSED_WINDOW)
MISTRAL_7B = dense("mistral", 32, 4096, 32, 8, 14336, 32000, 32768, sliding_window=4096)
MIXTRAL = dense("mixtral", 32, 4096, 32, 8, 14336, 32000, 32768, num_local_experts=8)
GEMMA2_9B = dense("gemma2", 42, 3584, 16, 8, 14336, 256000, 8192, head_dim=256)
GEMMA3_4B = gemma3(34, 2560, 10240)
GEMMA3_27B = gemma3(62, 5376, 21504, num_attention_heads=32, num_key_value_heads=16, head_dim=128)
QWEN3_NEXT = dense("qwen3_next", 48, 2048, 16, 2, 5120, 151936, 262144, head_dim=256)
DEEPSEEK_V3 = dense("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, 163840) | experts(
    "n_routed_experts", 256, 2048, n_shared_experts=1, first_k_dense_replace=3,
    rope_scaling={"type": "yarn", "factor": 40}, quantization_config={"quant_method": "fp8"},
)  # fmt: skip
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024}

# Name: config, billions of parameters, bytes of 16-bit KV cache for one token on one GPU.
# fmt: off
PUBLISHED = {
    "Llama 3.2 1B": (dense("llama", 16, 2048, 32, 8, 8192, 128256, 131072, **TIED), 1.236, 32768),
    "Llama 3.1 8B": (LLAMA_8B, 8.030, 131072),
    "Llama 3.1 70B": (LLAMA_70B, 70.55, 327680),
    "Llama 3.1 405B": (dense("llama", 126, 16384, 128, 8, 53248, 128256, 131072), 405.85, 516096),
    "Qwen2.5 0.5B": (dense("qwen2", 24, 896, 14, 2, 4864, 151936, 32768, **TIED), 0.494, 12288),
    "Qwen2.5 7B": (QWEN_7B, 7.616, 57344),
    "Qwen2.5 72B": (dense("qwen2", 80, 8192, 64, 8, 29568, 152064, 32768), 72.71, 327680),
    "Qwen1.5 MoE A2.7B": (
        dense("qwen2_moe", 24, 2048, 16, 16, 5632, 151936, 8192)
        | experts("num_experts", 60, 1408, shared_expert_intermediate_size=5632), 14.32, 196608),
    "Qwen3 0.6B": (dense("qwen3", 28, 1024, 16, 8, 3072, 151936, 40960, **TIED), 0.596, 114688),
    "Qwen3 32B": (dense("qwen3", 64, 5120, 64, 8, 25600, 151936, 40960), 32.76, 262144),
    "Qwen3 30B A3B": (
        dense("qwen3_moe", 48, 2048, 32, 4, 6144, 151936, 40960, head_dim=128)
        | experts("num_experts", 128, 768), 30.53, 98304),
    "Qwen3 235B A22B": (
        dense("qwen3_moe", 94, 4096, 64, 4, 12288, 151936, 40960, head_dim=128)
        | experts("num_experts", 128, 1536), 235.1, 192512),
    "Mistral 7B": (MISTRAL_7B, 7.242, 131072),
    "Mistral Nemo": (
        dense("mistral", 40, 5120, 32, 8, 14336, 131072, 131072, head_dim=128), 12.25, 163840),
    "Mixtral 8x7B": (MIXTRAL, 46.70, 131072),
    "Gemma 2 9B": (GEMMA2_9B, 9.242, 344064),
    "Gemma 3 4B": (GEMMA3_4B, 4.300, 139264),
    "Gemma 3 27B": (GEMMA3_27B, 27.43, 507904),
    "DeepSeek V2 Lite": (
        dense("deepseek_v2", 27, 2048, 16, 16, 10944, 102400, 163840, q_lora_rank=None)
        | experts("n_routed_experts", 64, 1408, n_shared_experts=2, first_k_dense_replace=1),
        15.71, 31104),
    "DeepSeek V3": (DEEPSEEK_V3, 671.0, 70272),
    "gpt-oss 20B": (gpt_oss(24, 32), 20.91, 49152),
    "gpt-oss 120B": (gpt_oss(36, 128), 116.83, 73728),
    "Phi-2": (dense("phi", 32, 2560, 32, None, 10240, 51200, 2048), 2.780, 327680),
    "Phi-3 mini": (dense("phi3", 32, 3072, 32, 32, 8192, 32064, 4096), 3.821, 393216),
    "Phi-4": (dense("phi3", 40, 5120, 40, 10, 17920, 100352, 16384), 14.66, 204800),
    "GPT-2": (GPT2 | {"vocab_size": 50257}, 0.1244, 36864),
}
# fmt: on
