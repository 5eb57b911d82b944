"""Turns a demand into the token ids that vLLM will see."""

from kvgate.counting.counter import LARGE_BYTES, Counted, Counter
from kvgate.counting.remote import RemoteTokenize
from kvgate.counting.startup import open_counter

__all__ = ["LARGE_BYTES", "Counted", "Counter", "RemoteTokenize", "open_counter"]
