"""The real admission core in front of simulated engines, under a virtual clock."""

from kvgate_loadtest.harness.simulation import NO_SETTINGS, TENANTS, Report, Setup, simulate

__all__ = ["NO_SETTINGS", "TENANTS", "Report", "Setup", "simulate"]
