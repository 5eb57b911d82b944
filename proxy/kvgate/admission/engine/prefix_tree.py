"""A mirror of one engine's prefix cache.

vLLM keys each block by a hash chain, so its cache is a tree. This is that tree with runs of blocks
merged into one node: a look-up costs a few byte comparisons however long the prompt is.

A node is *held* while a running request uses it, and *idle* after that. Idle nodes leave in vLLM's
order: least recently released first, and a request's tail before its head. A parent is never
released before its children, so the next node to leave is always a leaf.

Holding is not caching. A node stays after its release only if some request that held it got an
answer: one that vLLM turned away has left nothing there.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvgate.admission.messages import TOKEN_BYTES

# A prefix that this many requests have shared while running repays a copy on another replica.
POPULAR_OVERLAPS = 16


@dataclass(eq=False, slots=True)
class Node:
    tokens: bytes  # whole blocks; empty for generated tokens, whose ids we never see
    num_tokens: int
    parent: "Node | None" = None
    key: tuple[str, bytes] = ("", b"")  # namespace and first block
    children: "dict[tuple[str, bytes], Node]" = field(default_factory=dict)
    holders: dict[str, int] = field(default_factory=dict)  # running requests, by tenant
    num_overlaps: int = 0  # times it was taken while already held
    computed: bool = False

    def path(self) -> "Iterator[Node]":
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


@dataclass(slots=True)
class Match:
    cached_tokens: int = 0  # need no prefill
    held_tokens: int = 0  # of those, the ones that also need no room
    popular_tokens: int = 0  # of those, the ones that every replica may as well have
    # Those matched to their last block, or the one before.
    nodes: list[Node] = field(default_factory=list)


class PrefixTree:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.held_tokens = 0
        self.idle_tokens = 0
        self.held_by_tenant: Counter[str] = Counter()
        self._block_bytes = block_size * TOKEN_BYTES
        self._root = Node(b"", 0)
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def match(self, namespace: str, prompt: bytes) -> Match:
        match = Match()
        # vLLM always computes the last token, so a hit ends before it.
        for node, num_tokens in self._walk(namespace, prompt, len(prompt) - TOKEN_BYTES):
            match.cached_tokens += num_tokens
            if node.holders:
                match.held_tokens += num_tokens
            if node.num_overlaps >= POPULAR_OVERLAPS:
                match.popular_tokens += num_tokens
            # The last block holds the generation prompt, which a next turn may render otherwise.
            if num_tokens >= node.num_tokens - self.block_size:
                match.nodes.append(node)
        return match

    def acquire(self, namespace: str, prompt: bytes, tenant: str) -> Node:
        """Hold the prompt's whole blocks. Gives the last node, to release them by."""
        leaf, offset = self._root, 0
        for node, num_tokens in list(self._walk(namespace, prompt, len(prompt))):
            leaf = node if num_tokens == node.num_tokens else self._split(node, num_tokens)
            offset += num_tokens * TOKEN_BYTES
        if rest := prompt[offset : len(prompt) - len(prompt) % self._block_bytes]:
            leaf = self._attach(leaf, namespace, rest)
        for node in leaf.path():
            self._hold(node, tenant)
        return leaf

    def release(
        self, leaf: Node, tenant: str, num_generated_tokens: int = 0, *, computed: bool = True
    ) -> int:
        """Gives the number of tokens that became idle."""
        idle_before = self.idle_tokens
        if num_generated_tokens:
            self._make_idle(Node(b"", num_generated_tokens))
        for node in list(leaf.path()):
            node.computed |= computed
            node.holders[tenant] -= 1
            if not node.holders[tenant]:
                del node.holders[tenant]
                self.held_by_tenant[tenant] -= node.num_tokens
                if not self.held_by_tenant[tenant]:
                    del self.held_by_tenant[tenant]
            if not node.holders:
                self.held_tokens -= node.num_tokens
                if node.computed:
                    self._make_idle(node)
                else:
                    self._detach(node)
        return self.idle_tokens - idle_before

    def exclusive_tokens(self, leaf: Node) -> int:
        """The tokens that releasing this leaf would free."""
        num_tokens = 0
        for node in leaf.path():
            if sum(node.holders.values()) > 1:
                break
            num_tokens += node.num_tokens
        return num_tokens

    def evict(self, max_idle_tokens: int) -> None:
        max_idle_tokens = max(0, max_idle_tokens - max_idle_tokens % self.block_size)
        while (excess := self.idle_tokens - max_idle_tokens) > 0:
            node = next(iter(self._idle))
            lost = min(excess, node.num_tokens)
            self.idle_tokens -= lost
            node.num_tokens -= lost
            node.tokens = node.tokens[: node.num_tokens * TOKEN_BYTES]
            if not node.num_tokens:
                del self._idle[node]
                self._detach(node)

    def _walk(self, namespace: str, prompt: bytes, end: int) -> Iterator[tuple[Node, int]]:
        """The nodes along `prompt[:end]`, each with how many of its tokens match."""
        node, offset, step = self._root, 0, self._block_bytes
        while offset + step <= end:
            child = node.children.get((namespace, prompt[offset : offset + step]))
            if child is None:
                return
            size = self._common_bytes(child.tokens, prompt, offset, end)
            yield child, size // TOKEN_BYTES
            if size < len(child.tokens):
                return
            node, offset = child, offset + size

    def _common_bytes(self, tokens: bytes, prompt: bytes, offset: int, end: int) -> int:
        if prompt.startswith(tokens, offset, end):
            return len(tokens)
        step, view = self._block_bytes, memoryview(tokens)
        equal, differs = 1, len(tokens) // step  # in blocks; the key matched the first
        while differs - equal > 1:
            middle = (equal + differs) // 2
            if prompt.startswith(view[equal * step : middle * step], offset + equal * step, end):
                equal = middle
            else:
                differs = middle
        return equal * step

    def _split(self, node: Node, num_tokens: int) -> Node:
        """Put a new parent over `node`, which stays the tail: requests refer to it."""
        assert node.parent is not None
        size = num_tokens * TOKEN_BYTES
        head = Node(node.tokens[:size], num_tokens, node.parent, node.key)
        head.holders, head.num_overlaps = dict(node.holders), node.num_overlaps
        head.computed = node.computed
        node.parent.children[head.key] = head
        node.tokens, node.num_tokens = node.tokens[size:], node.num_tokens - num_tokens
        node.parent, node.key = head, (head.key[0], node.tokens[: self._block_bytes])
        head.children[node.key] = node
        if not head.holders:
            self._idle[head] = None
        return head

    def _attach(self, parent: Node, namespace: str, tokens: bytes) -> Node:
        key = (namespace, tokens[: self._block_bytes])
        node = parent.children[key] = Node(tokens, len(tokens) // TOKEN_BYTES, parent, key)
        self._make_idle(node)
        return node

    def _detach(self, node: Node) -> None:
        if node.parent is not None:
            del node.parent.children[node.key]
            node.parent = None

    def _hold(self, node: Node, tenant: str) -> None:
        if node.holders:
            node.num_overlaps += 1
        else:
            del self._idle[node]
            self.idle_tokens -= node.num_tokens
            self.held_tokens += node.num_tokens
        if tenant not in node.holders:
            self.held_by_tenant[tenant] += node.num_tokens
        node.holders[tenant] = node.holders.get(tenant, 0) + 1

    def _make_idle(self, node: Node) -> None:
        self._idle[node] = None
        self.idle_tokens += node.num_tokens
