"""Hides a prompt's tokens, and keeps what the core needs: its length, and what it shares.

Each block of tokens becomes copies of its keyed hash. Every process that shares a core does this to
all its prompts, so that they match each other.
"""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from kvgate.admission import TOKEN_BYTES

BLOCK_TOKENS = 16  # vLLM's blocks are multiples of this

Packed = tuple[int, bytes]  # a veiled prompt's length, and one hash for each block


def veiled(prompt: bytes, secret: str) -> bytes:
    num_tokens = len(prompt) // TOKEN_BYTES
    padded = prompt + b"\xff" * (-len(prompt) % (BLOCK_TOKENS * TOKEN_BYTES))
    blocks = np.frombuffer(padded, np.uint32).reshape(-1, BLOCK_TOKENS)
    hashes = (blocks @ _factors(secret) >> np.uint64(32)).astype(np.uint32)
    return unpacked((num_tokens, hashes.tobytes()))


def veiled_name(namespace: str, secret: str) -> str:
    """A cache's name holds its salt."""
    text = f"{secret} {namespace}".encode(errors="replace")
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def packed(prompt: bytes) -> Packed:
    return len(prompt) // TOKEN_BYTES, np.frombuffer(prompt, np.uint32)[::BLOCK_TOKENS].tobytes()


def unpacked(prompt: Packed) -> bytes:
    num_tokens, hashes = prompt
    return np.frombuffer(hashes, np.uint32).repeat(BLOCK_TOKENS)[:num_tokens].tobytes()


@lru_cache(maxsize=2)
def _factors(secret: str) -> NDArray[np.uint64]:
    """The upper half of a sum of products with random factors is a universal hash."""
    return np.frombuffer(
        hashlib.shake_256(f"veil {secret}".encode()).digest(8 * BLOCK_TOKENS), np.uint64
    )
