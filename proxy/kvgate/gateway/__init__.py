"""One request, from its headers to its last byte. `path` shows the whole way."""
