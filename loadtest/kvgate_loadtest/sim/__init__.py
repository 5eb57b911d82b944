"""A simulated vLLM: an engine free of I/O and clocks, and an HTTP server around it."""
