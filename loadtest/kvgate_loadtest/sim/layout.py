"""What a model's layers keep in the KV cache. The rig imports this too: standard library only."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Layout:
    num_full_layers: int = 1  # keep every token
    num_window_layers: int = 0  # keep the last `window` tokens
    window: int = 0
    num_state_layers: int = 0  # keep a state of fixed size, as Mamba does

    @property
    def is_dense(self) -> bool:
        return not (self.num_window_layers or self.num_state_layers)

    @property
    def num_groups(self) -> tuple[int, int, int]:
        """Of each kind. vLLM cuts the layers into groups of one size, each with its own blocks."""
        counts = self.num_full_layers, self.num_window_layers, self.num_state_layers
        least, most = min(filter(None, counts)), max(counts)
        size = most if most < 1.5 * least else least
        full, window, state = (math.ceil(count / size) for count in counts)
        return full, window, state


LAYOUTS = {
    "dense": Layout(),
    "gemma3": Layout(10, 52, window=1024),
    "gptoss": Layout(12, 12, window=128),
    "qwen3next": Layout(12, num_state_layers=36),
    "mixed": Layout(8, 16, window=2048, num_state_layers=16),
}


def parse_layout(text: str) -> Layout:
    """A name, or LAYERS,PERIOD,WINDOW: one layer in PERIOD is full, and window 0 means a state."""
    if text in LAYOUTS:
        return LAYOUTS[text]
    numbers = [int(part) if part.strip().isdecimal() else -1 for part in text.split(",")]
    if len(numbers) != 3 or min(numbers[:2]) < 1 or numbers[2] < 0:
        raise ValueError(f"a layout is {', '.join(LAYOUTS)} or LAYERS,PERIOD,WINDOW, not {text!r}")
    num_layers, period, window = numbers
    full, others = num_layers // period, num_layers - num_layers // period
    return Layout(full, others, window) if window else Layout(full, num_state_layers=others)
