"""Tiny real transformers models, with sizes that do not coincide."""

import torch
import transformers

LLAMA = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 6,
    "max_position_embeddings": 16,
}
GPT2 = {
    "vocab_size": 50,
    "n_embd": 24,
    "n_layer": 5,
    "n_head": 4,
    "n_positions": 16,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_GROUPED = {**_EXPERTS, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
_LATENT = {"q_lora_rank": 14, "kv_lora_rank": 10, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
_LATENT |= {"num_key_value_heads": 8}
FURTHER = {
    "qwen2_moe": {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 20},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "eos_token_id": 1, "pad_token_id": None},
    "glm4_moe": _GROUPED,
    "deepseek_v2": {**_GROUPED, **_LATENT},
    "deepseek_v3": {**_GROUPED, **_LATENT},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"eos_token_id": 1, "pad_token_id": None},
}
TOKENS = torch.tensor([[3, 49, 17, 8, 21, 30], [5, 1, 44, 12, 9, 27]])


def tiny(model_type, **changes):
    """Every value is random, biases and norms too, so that no misplaced tensor goes unnoticed."""
    torch.manual_seed(0)
    sizes = GPT2 if model_type == "gpt2" else LLAMA | FURTHER.get(model_type, {})
    if "qk_rope_head_dim" in sizes:
        del sizes["head_dim"]
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def saved(folder, model_type="llama", **changes):
    tiny(model_type, **changes).save_pretrained(folder)
    return folder


def logits(folder):
    """From a strict load."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def trained(model, steps=2, **settings):
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=1e-2, **settings)
    train(model, optimizer, steps)
    return optimizer


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def raw_bytes(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1).view(torch.uint8).numpy().tobytes()
