"""The arithmetic of `kvgate plan` and the diagnosis of `kvgate check`.

Only `source` and `survey` do I/O. Nothing is re-exported, so that a plan loads no HTTP client.
"""
