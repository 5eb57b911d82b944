"""Long runs of real proxies against simulated replicas, with everything going wrong."""
