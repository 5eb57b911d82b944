"""Turns a demand into the token ids that vLLM will see."""

from kvgate.counting.counter import Counted, Counter
from kvgate.counting.remote import RemoteTokenize
from kvgate.counting.startup import open_counter

__all__ = ["Counted", "Counter", "RemoteTokenize", "open_counter"]
