"""The arithmetic of `kvgate plan` and the diagnosis of `kvgate check`.

A plan goes from `source` (the checkpoint) through `model` (with `layers` for its cache and
`tensors` for its weights) to `memory` (with `groups` for vLLM's blocks). Only `source`, `files` and
`survey` do I/O. Nothing is re-exported, so that each command loads only what it needs.
"""
