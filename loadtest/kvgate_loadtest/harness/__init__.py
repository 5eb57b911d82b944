"""The real admission core in front of simulated engines, under a virtual clock."""

from kvgate_loadtest.harness.simulation import TENANTS, Report, Setup, simulate

__all__ = ["TENANTS", "Report", "Setup", "simulate"]
