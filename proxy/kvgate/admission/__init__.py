"""The admission core: synchronous and pure. Events and `now` go in, decisions come out."""
