"""What megatron-core's local layers lack on a CPU, and stand-ins for the layers that only Megatron Bridge has."""

import torch
from megatron.core.tensor_parallel import RowParallelLinear, copy_to_tensor_model_parallel_region
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.torch_norm import WrappedTorchNorm


class Norm(torch.nn.RMSNorm):
    """Megatron refuses torch's norm with sequence parallelism, which experts need, and with zero-centred gamma."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.offset = float(config.layernorm_zero_centered_gamma)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return torch.nn.functional.rms_norm(x, self.normalized_shape, self.weight + self.offset, self.eps)


def patch():
    new_norm, attention, row = WrappedTorchNorm.__new__, DotProductAttention.__init__, RowParallelLinear.forward

    def norm(cls, config, hidden_size, eps=1e-5, **others):
        is_refused = config.sequence_parallel or config.layernorm_zero_centered_gamma
        return Norm(config, hidden_size, eps) if is_refused else new_norm(cls, config, hidden_size, eps, **others)

    def row_forward(self, x):
        if self.is_expert and self.bias is not None:
            # 0.16.1 would add up the gradients of different experts' biases across the TP ranks.
            self.bias.sequence_parallel = False
        output, bias = row(self, x)
        # Experts add their bias in place.
        return getattr(self, "post_layernorm", torch.clone)(output), bias

    def rotate_keys(x, *arguments, **keywords):
        # All heads share the rotary keys, and 0.16.1's local spec forgets to sum their gradient over the TP ranks.
        return rotate(copy_to_tensor_model_parallel_region(x) if x.shape[-2] == 1 else x, *arguments, **keywords)

    rotate, multi_latent_attention.apply_rotary_pos_emb = multi_latent_attention.apply_rotary_pos_emb, rotate_keys
    WrappedTorchNorm.__new__, RowParallelLinear.forward = norm, row_forward
    DotProductAttention.__init__ = lambda *a, k_channels=None, v_channels=None, **k: attention(*a, **k)  # noqa: PLW0108
    for name in ("TELinear", "TEColumnParallelLinear"):
        setattr(multi_latent_attention, name, type(name, (), {}))


class _NormAcrossHeads(Norm):
    def forward(self, x):
        return super().forward(x.flatten(-2)).view_as(x)


def as_bridge_builds(model, model_type):
    """Gemma's scaled embedding and further norms, and OLMoE's wide norms (at TP 1)."""
    config = model.config
    if model_type.startswith("gemma") and model.pre_process:
        model.embedding.register_forward_hook(lambda _, __, output: output * config.hidden_size**0.5)
    for module in list(model.modules()):
        if model_type in ("gemma2", "gemma3_text") and isinstance(module, RowParallelLinear):
            module.post_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        if model_type == "olmoe" and isinstance(module, SelfAttention):
            for name, heads in (("q_layernorm", config.num_attention_heads), ("k_layernorm", config.num_query_groups)):
                setattr(module, name, _NormAcrossHeads(config, heads * config.kv_channels, config.layernorm_epsilon))
    return model
