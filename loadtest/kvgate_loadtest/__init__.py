"""A simulated vLLM, workloads and benchmarks for kvgate."""
