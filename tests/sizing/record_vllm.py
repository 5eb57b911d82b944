"""Records how vLLM itself sizes models on an H100, with no GPU. See docs/sizing.md.

Each line in has a `config`, and may have vLLM's `flags` and the `cache_gib` of each GPU. The same
line comes out with vLLM's answer. The model is built on torch's meta device, which holds no data,
and vLLM's planner is given its layers. Only the card and the compiled kernels are stand-ins.
"""

import json
import os
import sys
import tempfile
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

os.environ.update(VLLM_PLUGINS="", VLLM_LOGGING_LEVEL="CRITICAL", VLLM_HOST_IP="127.0.0.1")
os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1")

import torch
import transformers
import triton.backends

KERNELS = "_C_stable_libtorch _moe_C_stable_libtorch _flashmla_C _flashmla_extension_C _flashkda_C"
KERNELS += " vllm_flash_attn._vllm_fa2_C vllm_flash_attn._vllm_fa3_C"
# These types' classes come with their checkpoints, and add nothing that matters here.
REMOTE_CLASSES = {"mimo": "Qwen2Config", "nemotron-nas": "LlamaConfig"}


class AbsentPackages:
    def find_spec(self, name, path, target=None):
        is_absent = name.split(".")[0] in ("torchvision", "torchaudio", "cutlass", "quack")
        is_absent |= "bf16x3_router_gemm" in name or ".cute_dsl." in name
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


class OnMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and str(kwargs["device"]) != "cpu":
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


def stand_in_for_ops(is_wanted):
    real = torch._ops._OpNamespace.__getattr__

    def find(self, name):
        is_kernel = self.name in ("_C", "_moe_C", "_flashkda_C") and not name.startswith("__")
        return MagicMock(return_value=1) if is_kernel and is_wanted(name) else real(self, name)

    torch._ops._OpNamespace.__getattr__ = find


def pretend_to_have_an_h100():
    sys.modules.update({f"vllm.{name}": MagicMock() for name in KERNELS.split()})
    card = MagicMock(total_memory=80 << 30, multi_processor_count=132, major=9, minor=0)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})
    stand_in_for_ops(lambda name: "support" in name)
    for name, backend in triton.backends.backends.items():
        backend.driver.is_active = staticmethod(lambda name=name: name == "nvidia")
    transformers.utils.is_torchvision_available()  # it remembers that they are absent
    transformers.utils.is_torchaudio_available()
    sys.meta_path.insert(0, AbsentPackages())

    import vllm.platforms
    import vllm.utils.import_utils
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    vllm.utils.import_utils.has_deep_gemm = lambda: True
    NonNvmlCudaPlatform.device_count = classmethod(lambda _: 64)
    vllm.platforms._current_platform = NonNvmlCudaPlatform()

    import vllm.engine.arg_utils
    import vllm.model_executor.models.qwen3_moe  # loaded once, for all the cases
    import vllm.v1.worker.gpu.attn_utils
    import vllm.v1.worker.workspace

    vllm.v1.worker.workspace._manager = MagicMock()
    vllm.utils.flashinfer.has_flashinfer_sm90_nope_mla = lambda: True
    vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()
    stand_in_for_ops(lambda _: True)


def register_remote_class(name):
    base = getattr(transformers, REMOTE_CLASSES[name])

    class Block(dict):
        def __getattr__(self, key):
            if key not in self:
                raise AttributeError(key)
            return Block(self[key]) if isinstance(self[key], dict) else self[key]

    class Remote(base):
        model_type = name

        def __init__(self, block_configs=(), **values):
            base.__init__(self, **{key: v for key, v in values.items() if v is not None})
            self.block_configs = [Block(block) for block in block_configs]

    transformers.AutoConfig.register(name, Remote)


def ranks(size, rank=0):
    ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
    return MagicMock(world_size=size, rank_in_group=rank, rank=rank, ranks=range(size), **ends)


def ask_vllm(case, folder):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state as state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.attention.backends import utils as layouts
    from vllm.v1.core import kv_cache_planning, kv_cache_utils
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    if case["config"]["model_type"] in REMOTE_CLASSES:
        register_remote_class(case["config"]["model_type"])
    Path(folder, "config.json").write_text(json.dumps(case["config"]))
    if "hf_quant_config" in case:
        Path(folder, "hf_quant_config.json").write_text(json.dumps(case["hf_quant_config"]))
    bare = dict.fromkeys(("skip_tokenizer_init", "enforce_eager", "language_model_only"), True)
    args = EngineArgs(model=folder, load_format="dummy", **bare, **case.get("flags", {}))
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    state._WORLD = state._DP = state._DCP = state._PCP = state._EPLB = ranks(1)
    state._TP = state._EP = ranks(args.tensor_parallel_size)
    torch.set_default_dtype(config.model_config.dtype)
    modules = config.compilation_config.static_forward_context
    stages, weight_bytes = [], 0
    for rank in range(args.pipeline_parallel_size):
        state._PP = ranks(args.pipeline_parallel_size, rank)
        modules.clear()
        with set_current_vllm_config(config), torch.device("meta"), OnMeta():
            weight_bytes += sum(p.nbytes for p in initialize_model(config).parameters())
            current_platform.update_block_size_for_backend(config)
            stages.append(get_kv_cache_layer_configs(config))
            backends = {modules[name].get_attn_backend() for name in stages[-1]}
            names = [layout.name for layout in layouts.get_supported_kv_cache_layouts(backends)]
    layouts.resolve_kv_cache_layout(config, [names], [c for s in stages for c in s.values()])
    groups = kv_cache_planning.get_global_kv_cache_groups(config, stages)
    rooms = [case.get("cache_gib", 200) << 30] * len(stages)
    pools = kv_cache_planning.get_kv_cache_configs(config, stages, rooms, groups)
    pool = kv_cache_utils.generate_scheduler_kv_cache_config(pools)
    return {
        "max_model_len": config.model_config.max_model_len,
        "num_blocks": pool.num_blocks,
        "kv_cache_tokens": kv_cache_utils.get_kv_cache_capacity(config, pool)[0],
        "weight_bytes": weight_bytes * args.tensor_parallel_size,
    }


def main():
    pretend_to_have_an_h100()
    for case in map(json.loads, sys.stdin.readlines()):
        if os.fork():  # building a model changes vLLM's global state
            os.wait()
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                case["vllm"] = ask_vllm(case, folder)
        except Exception as error:
            traceback.print_exc()
            case["vllm"] = {"error": str(error)}
        print(json.dumps(case), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main()
