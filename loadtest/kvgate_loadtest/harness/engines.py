"""Engines of other sizes than the rig's, and the rig's other layouts."""

from dataclasses import replace

from kvgate_loadtest.sim.config import EngineConfig
from kvgate_loadtest.sim.cost import H100_SPEED
from kvgate_loadtest.sim.layout import LAYOUTS

# An 8B model on one H100, at vLLM's defaults: 490k tokens.
H100 = EngineConfig(7665, 64, 1024, 8192, max_model_len=131_072, speed=H100_SPEED)
# A 70B model on a few of them: 150k tokens.
H100_70B = replace(H100, num_blocks=2345, speed=H100_SPEED / 3.5)
HUGE_CACHE = EngineConfig(num_blocks=2**17 + 1, max_num_seqs=1024, max_num_batched_tokens=8192)

LONG_WINDOW = EngineConfig(max_model_len=65_536)
GEMMA3 = EngineConfig(28_673, max_model_len=131_072, layout=LAYOUTS["gemma3"])
GPTOSS = EngineConfig(4600, max_num_batched_tokens=8192, layout=LAYOUTS["gptoss"])
QWEN3NEXT = EngineConfig(601, 544, max_model_len=131_072, layout=LAYOUTS["qwen3next"])
