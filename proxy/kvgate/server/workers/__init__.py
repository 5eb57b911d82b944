"""`workers: N`: several processes on one port.

The process that was started, the *parent*, takes no requests. It keeps whatever there must be one
of: the admission core, quotas and usage, the settings, the admin port and the request log. Each
worker reads, counts and relays, and asks the parent over its `link`.
"""
