"""Real megatron-core on a CPU. Its wheel has no `megatron.training`, so the steps of that loader are taken here."""

import contextlib
import functools
from pathlib import Path

import torch
import torch.distributed as dist


def _redirect_cuda():
    def on_cpu(factory):
        def make(*args, **kwargs):
            return factory(*args, **{**kwargs, **({"device": "cpu"} if kwargs.get("device") == "cuda" else {})})

        return make

    for name in ("zeros", "ones", "empty", "tensor", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    plain_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *a, **k: (
        plain_type(self, *a, **k) if a or k else plain_type(self).replace("torch.", "torch.cuda.")
    )
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None


from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402
from megatron.core.distributed.finalize_model_grads import finalize_model_grads  # noqa: E402
from megatron.core.fusions.fused_bias_geglu import quick_gelu  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer  # noqa: E402
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

# Imported here, once, or every rank would import them on first use.
import megatron_layers  # noqa: E402, isort: skip
import torch._dynamo  # noqa: E402, isort: skip
import torch.distributed.checkpoint  # noqa: E402, isort: skip

_redirect_cuda()
megatron_layers.patch()
moe_utils.te_general_gemm = None
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
_set_states = DistributedOptimizer._set_main_param_and_optimizer_states


@torch.no_grad()
def _set_states_keeping_step(self, parameter, tensors):
    """0.16.1 looks for a step among the flat tensors, where it never saves one, unless its Adam is a fused one."""
    group, order = self.model_param_group_index_map[parameter]
    step = self.optimizer.state[self.optimizer.param_groups[group]["params"][order]]["step"]
    _set_states(self, parameter, {"step": step, **tensors})


DistributedOptimizer._set_main_param_and_optimizer_states = _set_states_keeping_step
ROWS, LENGTH = 12, 8


def batch(step, vocabulary):
    rows = [
        [(17 * step + 29 * b + 5 * t * t + 3 * t * b + 1) % vocabulary for t in range(LENGTH + 1)] for b in range(ROWS)
    ]
    return torch.tensor(rows)


class Run:
    """A model, and an optimizer if asked, built from a checkpoint's own args and loaded from it."""

    def __init__(self, folder, with_optimizer, overrides):
        latest = Path(folder, "latest_checkpointed_iteration.txt").read_text()
        self.folder = Path(folder, latest if latest == "release" else f"iter_{int(latest):07d}")
        self.distributed = dist_checkpointing.check_is_distributed_checkpoint(str(self.folder))
        first = self.folder / "common.pt" if self.distributed else min(self.folder.glob("*/model_optim_rng.pt"))
        self.common = torch.load(first, weights_only=False)
        self.args = args = self.common["args"]
        vars(args).update(overrides)
        self.vpp = args.virtual_pipeline_model_parallel_size
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            self.vpp,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        )
        self.config = self._config()
        self.models = [self._model(stage) for stage in (range(self.vpp) if self.vpp else [None])]
        self.chunks, self.optimizer = self.models, None
        if args.bf16:
            self.chunks = [Float16Module(self.config, model) for model in self.models]
        if with_optimizer:
            self._build_optimizer()
        self._load()

    def _config(self):
        args, given = self.args, vars(self.args)
        same = (
            *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "normalization"),
            *("layernorm_epsilon", "add_bias_linear", "add_qkv_bias", "qk_layernorm", "bf16", "params_dtype"),
            *("moe_router_topk", "moe_ffn_hidden_size", "attention_dropout", "hidden_dropout"),
            *(f"{axis}_model_parallel_size" for axis in ("tensor", "pipeline", "virtual_pipeline", "expert")),
            *("expert_tensor_parallel_size", "sequence_parallel", "layernorm_zero_centered_gamma", "softmax_scale"),
            *("window_size", "window_attn_skip_freq", "softmax_type", "glu_linear_offset", "moe_layer_freq"),
            *("activation_func_clamp_value", "moe_shared_expert_intermediate_size", "moe_shared_expert_gate"),
            *(f"moe_router_{key}" for key in ("pre_softmax", "score_function", "num_groups", "group_topk", "dtype")),
            *(f"moe_router_{key}" for key in ("topk_scaling_factor", "enable_expert_bias", "bias_update_rate")),
        )
        if is_latent := given.get("multi_latent_attention"):
            same += tuple(MLATransformerConfig.__annotations__)
        gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh")
        gelu = (
            gelu if given.get("openai_gelu") else quick_gelu if given.get("quick_geglu") else torch.nn.functional.gelu
        )
        config = (MLATransformerConfig if is_latent else TransformerConfig)(
            **{key: given[key] for key in same if key in given},
            num_query_groups=args.num_query_groups if args.group_query_attention else None,
            num_moe_experts=args.num_experts,
            num_layers_in_first_pipeline_stage=given.get("decoder_first_pipeline_num_layers"),
            num_layers_in_last_pipeline_stage=given.get("decoder_last_pipeline_num_layers"),
            gated_linear_unit=any(map(given.get, ("swiglu", "quick_geglu", "gated_linear_unit"))),
            activation_func=torch.nn.functional.silu if args.swiglu else gelu,
            bias_activation_fusion=given.get("bias_gelu_fusion", False),
            moe_router_load_balancing_type="none",
            pipeline_dtype=args.params_dtype,
            use_cpu_initialization=True,
            finalize_model_grads_func=finalize_model_grads,
        )
        vars(config).update({key: value for key, value in given.items() if key.startswith("yarn_")})
        return config

    def _model(self, stage):
        args, virtual = self.args, {"ignore_virtual": False, "vp_stage": stage}
        if args.num_experts:
            spec = get_gpt_decoder_block_spec(self.config, False, args.normalization, vp_stage=stage)
        else:
            spec = get_gpt_layer_local_spec(qk_layernorm=args.qk_layernorm, normalization=args.normalization)
        model = GPTModel(
            self.config,
            spec,
            args.padded_vocab_size,
            args.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(**virtual),
            post_process=parallel_state.is_pipeline_last_stage(**virtual),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_base=getattr(args, "rotary_base", 10000),
            rope_scaling=getattr(args, "use_rope_scaling", False),
            rope_scaling_factor=getattr(args, "rope_scaling_factor", 8.0),
            rotary_percent=getattr(args, "rotary_percent", 1.0),
            vp_stage=stage,
        )
        return megatron_layers.as_bridge_builds(model, getattr(args, "ckpttool_config", {}).get("model_type", ""))

    def _build_optimizer(self):
        args, zero = self.args, self.args.use_distributed_optimizer
        buckets = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=zero,
            overlap_grad_reduce=getattr(args, "overlap_grad_reduce", False),
            bucket_size=getattr(args, "ddp_bucket_size", None),
        )
        self.chunks = [
            DistributedDataParallel(self.config, buckets, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(self.chunks)
        ]
        # Every rate and beta here is wrong, so that only what is loaded gives the right losses.
        settings = OptimizerConfig(
            lr=None,
            min_lr=None,
            adam_beta1=0.5,
            clip_grad=getattr(args, "clip_grad", 0.0),
            bf16=args.bf16,
            params_dtype=args.params_dtype,
            use_distributed_optimizer=zero,
        )
        settings.lr = settings.min_lr = 1.0
        self.optimizer = get_megatron_optimizer(settings, self.chunks)
        saved = self.common["opt_param_scheduler"]
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.0, 1.0, 1.0, 0, 1, "constant", saved["start_wd"], saved["end_wd"], 1, "constant"
        )

    def _keys(self):
        return [f"model{stage}" for stage in range(self.vpp)] if self.vpp else ["model"]

    def sharded(self, metadata, is_loading):
        metadata = {**metadata, "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        models = zip(self._keys(), self.models, strict=True)
        state = {key: model.sharded_state_dict(metadata=metadata) for key, model in models}
        if self.optimizer:
            state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
        return state

    def _load(self):
        args = self.args
        if self.distributed:
            if self.optimizer:
                self._allocate_moments()
            state = dist_checkpointing.load(self.sharded(self.common["content_metadata"], True), str(self.folder))
        else:
            name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
            name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}" * (
                args.pipeline_model_parallel_size > 1
            )
            name += f"_{parallel_state.get_expert_model_parallel_rank():03d}" * (args.expert_model_parallel_size > 1)
            state = torch.load(self.folder / name / "model_optim_rng.pt", weights_only=False)
        for key, model in zip(self._keys(), self.models, strict=True):
            if self.distributed:
                loaded = {"output_layer._extra_state": None, **state[key]}
                state[key] = {name: loaded[name] for name in model.state_dict()}
            model.load_state_dict(state[key], strict=True)
        if self.optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
            if args.use_distributed_optimizer and not self.distributed:
                self.optimizer.load_parameter_state(str(self.folder / name / "distrib_optim.pt"))
            for chained in self.optimizer.chained_optimizers:
                for slots in chained.optimizer.state.values() if args.use_distributed_optimizer else ():
                    # 0.16.1 gives them all one tensor, which torch's Adam would advance once for each.
                    slots["step"] = slots["step"].clone()
            self.scheduler.load_state_dict(state["opt_param_scheduler"])

    def _allocate_moments(self):
        """A distributed load fills existing tensors, and torch's Adam has none before its first step."""
        for adam in (chained.optimizer for chained in self.optimizer.chained_optimizers):
            for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
                moments = {slot: torch.full_like(parameter, torch.nan) for slot in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(99.0), **moments}

    def inputs(self, tokens):
        positions = torch.arange(LENGTH).expand(len(tokens), -1)
        return tokens[:, :-1], positions, torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

    def step(self, number, vocabulary):
        def forward(batches, model):
            tokens = next(batches)
            return model(*self.inputs(tokens), labels=tokens[:, 1:]), lambda x: (x.mean(), {"loss": x.mean().item()})

        own = batch(number, vocabulary).chunk(parallel_state.get_data_parallel_world_size())
        micro = own[parallel_state.get_data_parallel_rank()].chunk(2)
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(micro) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=len(micro[0]),
        )
        assert self.optimizer.step()[0]
        self.scheduler.step(ROWS)
        total = torch.tensor([sum(entry["loss"] for entry in losses), len(losses)], dtype=torch.float64)
        dist.all_reduce(total)
        return (total[0] / total[1]).item()


def logits(folder, vocabulary):
    run = Run(folder, False, {})
    with torch.no_grad():
        return run.models[0].eval()(*run.inputs(batch(0, vocabulary)), runtime_gather_output=True).tolist()


def losses(folder, vocabulary, **overrides):
    run = Run(folder, True, overrides)
    return [run.step(run.common["iteration"] + number, vocabulary) for number in range(3)]


def logits_and_losses(folder, vocabulary):
    """The logits of the first batch only without a pipeline."""
    run, found = Run(folder, True, {}), None
    if run.args.pipeline_model_parallel_size == 1:
        with torch.no_grad():
            found = run.models[0](*run.inputs(batch(0, vocabulary)), runtime_gather_output=True).tolist()
    return found, [run.step(run.common["iteration"] + number, vocabulary) for number in range(3)]


def saved_again(folder, destination, metadata, **overrides):
    """Megatron's own torch_dist save of what it loaded."""
    run = Run(folder, True, overrides)
    metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True, **metadata}
    state = {key: run.common[key] for key in ("args", "checkpoint_version", "iteration", "opt_param_scheduler")}
    Path(destination).mkdir(exist_ok=True)
    strategy = dist_checkpointing.serialization.get_default_save_sharded_strategy()
    strategy.save = functools.partial(_save_in_process, strategy)
    dist_checkpointing.save(state | run.sharded(metadata, False), destination, strategy, content_metadata=metadata)


def _save_in_process(strategy, state, folder):
    """The same plan, without the helper processes of Megatron's asynchronous writer."""
    planning = dist_checkpointing.strategies.torch
    state, _, _ = planning._replace_state_dict_keys_with_sharded_keys(state, strategy.keep_only_main_replica)
    planner = planning.MCoreSavePlanner(dedup_replicated_tensors=False, flatten_state_dict=False)
    torch.distributed.checkpoint.save(
        planning.mcore_to_pyt_state_dict(state, False), checkpoint_id=folder, planner=planner
    )
