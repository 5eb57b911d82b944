"""Figures that are worked out from the admission core's events. It is as pure as the core.

`demand` is the work that a model is offered, for an autoscaler. It measures the engines' time with
`utilisation`, and compares requests by their `price`. `reuse` finds the prefix hits that vLLM loses
during a shadow trial.
"""

from kvgate.reporting.reporter import Report, Reporters

__all__ = ["Report", "Reporters"]
