"""An OpenAI-compatible admission-control proxy for vLLM."""
