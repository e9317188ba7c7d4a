"""The prefix cache finds computed state by the tokens that led to it. It is a tree of blocks of tokens.

Nodes are keyed by the tokens themselves, not by a hash, so no prompt can be given another's state. Each
scope has a tree of its own, since a hit tells that somebody has sent those tokens before.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipe.program.batch import BLOCK_TOKENS, DROPPED, FULL, RECURRENT, WINDOWED, Window, blocks_for
from pipe.protocol.parking import digest_after, root_digest, state_key
from pipe.scheduler.block_pool import BlockPool
from pipe.scheduler.parking import Parking

LEAST_FOR_A_TAIL = 1024  # tokens; the last part of a block is not worth a copy for every short request

Key = tuple[int, ...]
Offer = Callable[[bytes, int], None]  # takes the key of some state, and its block


@dataclass(eq=False, slots=True)
class PrefixNode:
    """A node holds the state of one block of tokens, which follows those of its ancestors."""

    parent: "PrefixNode | None"  # None for a root, and once evicted
    key: Key  # a leaf may have less than a block of tokens
    children: dict[Key, "PrefixNode"] = field(default_factory=dict)
    blocks: dict[str, int] = field(default_factory=dict)  # its KV, per group; the windowed one may be gone
    snapshots: dict[Key, int] = field(default_factory=dict)  # recurrent state after some further tokens
    digest: bytes = b""  # of its scope and all tokens up to its end, if it is whole and state is parked
    parks_window: bool = False  # its windowed KV is near a place where a later prompt is likely to resume


class PrefixMatch(NamedTuple):
    """A match is the cached state that a sequence can start from."""

    length: int = 0  # where a sequence can resume
    path: tuple[PrefixNode, ...] = ()  # the nodes that hold so many tokens
    snapshot: int | None = None
    known: int = 0  # how far the tokens were seen before, whether or not all their state is left


class PrefixCache:
    """This stores and finds prefixes. It also hands out blocks, since that may mean evicting one."""

    def __init__(
        self, pools: Mapping[str, BlockPool], window: Window | None, parking: Parking | None
    ) -> None:
        self._pools, self._window, self._parking = pools, window, parking
        self._roots: dict[str, PrefixNode] = {}  # by scope, while it has any blocks
        self._scopes: dict[PrefixNode, str] = {}  # of each root
        self._homes: dict[tuple[str, int], tuple[PrefixNode, Key]] = {}  # of each kept block

    def take(self, group: str) -> int:
        pool = self._pools[group]
        if not pool.free:
            block = next(iter(pool.idle))
            if self._parking:
                self._offer_evicted(group, block, self._parking.park)
            self._evict(group, block)
        return pool.take_free()

    def whole_blocks(self, tokens: list[int], limit: int, scope: str) -> list[PrefixNode]:
        """Returns the nodes of the blocks with which tokens[:limit] begin."""
        path: list[PrefixNode] = []
        node = self._roots.get(scope)
        for start in range(0, limit - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            if not (node := node and node.children.get(tuple(tokens[start : start + BLOCK_TOKENS]))):
                break
            path.append(node)
        return path

    def match(self, tokens: list[int], limit: int, scope: str = "") -> PrefixMatch:
        """Returns the longest prefix of tokens[:limit] with state in all groups, if it fills a block."""
        path = self.whole_blocks(tokens, limit, scope)
        known = len(path) * BLOCK_TOKENS
        if path and (node := path[-1]).children:
            rest = tokens[known : min(known + BLOCK_TOKENS, limit)]
            closest = max(reversed(node.children), key=lambda key: common_length(key, rest))
            path.append(node.children[closest])
            known += common_length(closest, rest)
        for length, snapshot in self._resumable(path, tokens, known):
            first = self._window.first_visible(length) // BLOCK_TOKENS if self._window else len(path)
            if all(WINDOWED in path[index].blocks for index in range(first, blocks_for(length))):
                return PrefixMatch(length, tuple(path[: blocks_for(length)]), snapshot, known)
        return PrefixMatch(known=known)

    def store(
        self,
        path: list[PrefixNode],
        tokens: list[int],
        length: int,
        tables: Mapping[str, list[int]],
        scope: str = "",
    ) -> None:
        """Keeps the KV of tokens[:length]. `path` lists the whole blocks stored so far, and grows."""
        if path and not path[-1].parent:  # evicted, after another sequence's copy took its place
            path.clear()
        for index in range(len(path), blocks_for(length)):
            parent = path[-1] if path else self._root(scope)
            key = tuple(tokens[index * BLOCK_TOKENS : min((index + 1) * BLOCK_TOKENS, length)])
            node = parent.children.get(key) or parent.children.setdefault(key, PrefixNode(parent, key))
            for group, table in tables.items():
                if group != RECURRENT and table[index] != DROPPED:
                    self._attach(node, group, table[index])
            if len(key) == BLOCK_TOKENS:
                path.append(node)
                if parking := self._parking:
                    node.digest = node.digest or digest_after(parent.digest, key)
                    if index < parking.limits.saved_blocks:
                        self._save([node], FULL)

    def make_resumable(self, path: list[PrefixNode], tokens: list[int], length: int) -> None:
        """Parks what a sequence needs to resume at `length`, besides whole blocks of full attention."""
        whole, parking = length // BLOCK_TOKENS, self._parking
        if not (parking and whole):
            return
        if self._window:
            nodes = path[self._window.first_visible(whole * BLOCK_TOKENS) // BLOCK_TOKENS : whole]
            for node in nodes:
                node.parks_window = True
            self._save(nodes, WINDOWED)
        if RECURRENT not in self._pools and length >= LEAST_FOR_A_TAIL:  # a snapshot brings its own
            for offer in (parking.park, parking.save):
                _offer_tail(path[whole - 1], tuple(tokens[whole * BLOCK_TOKENS : length]), offer)

    def renew(self, path: list[PrefixNode]) -> None:
        """Counts a sequence as used on disk. Its start comes last, since the rest is useless without that."""
        if self._parking:
            self._save(path[: self._parking.limits.saved_blocks][::-1], FULL)

    def store_snapshot(self, path: list[PrefixNode], tokens: list[int], length: int, block: int) -> None:
        """Keeps the recurrent state after tokens[:length], whose KV has just been stored."""
        whole = length // BLOCK_TOKENS
        node, key = path[whole - 1], tuple(tokens[whole * BLOCK_TOKENS : length])
        if key in node.snapshots:
            self._forget(RECURRENT, node.snapshots[key])
        node.snapshots[key] = block
        self._keep(RECURRENT, block, node, key)
        if self._parking:
            _offer_snapshot(node, key, self._parking.save)

    def park_state(self, path: list[PrefixNode], tokens: list[int], length: int, block: int) -> None:
        """Parks the recurrent state after tokens[:length] straight from a sequence's own block."""
        if self._parking:
            whole = length // BLOCK_TOKENS
            _offer_snapshot(
                path[whole - 1], tuple(tokens[whole * BLOCK_TOKENS : length]), self._parking.park, block
            )

    def _save(self, nodes: list[PrefixNode], group: str) -> None:
        assert self._parking
        for node in nodes:
            if node.parent and group in node.blocks:
                self._parking.save(state_key(group, node.digest), node.blocks[group])

    def _offer_evicted(self, group: str, block: int, offer: Offer) -> None:
        """Offers all the state that goes, or cannot be resumed from, once this block is evicted."""
        node, key = self._homes[group, block]
        if group == RECURRENT:
            _offer_snapshot(node, key, offer)
            return
        assert node.parent
        for tail in node.parent.snapshots:
            if tail and node.key[: len(tail)] == tail:
                _offer_snapshot(node.parent, tail, offer)
        for lost in reversed(_branch(node)) if group == FULL else [node]:
            if lost.parks_window and WINDOWED in lost.blocks:
                offer(state_key(WINDOWED, lost.digest), lost.blocks[WINDOWED])
            if group == FULL and lost.digest:
                for tail in lost.snapshots:
                    _offer_snapshot(lost, tail, offer)
                offer(state_key(FULL, lost.digest), lost.blocks[FULL])

    def _root(self, scope: str) -> PrefixNode:
        if scope not in self._roots:
            root = self._roots[scope] = PrefixNode(None, (), digest=root_digest(scope))
            self._scopes[root] = scope
        return self._roots[scope]

    def _resumable(
        self, path: list[PrefixNode], tokens: list[int], known: int
    ) -> Iterator[tuple[int, int | None]]:
        """Yields the lengths at which a sequence might resume, longest first, each with its snapshot."""
        for whole in range(known // BLOCK_TOKENS, 0, -1):
            start = whole * BLOCK_TOKENS
            if RECURRENT not in self._pools:
                yield from ((min(known, start + BLOCK_TOKENS), None), (start, None))
                continue
            snapshots = path[whole - 1].snapshots
            for key in sorted(snapshots, key=len, reverse=True):
                if start + len(key) <= known and key == tuple(tokens[start : start + len(key)]):
                    yield start + len(key), snapshots[key]

    def _attach(self, node: PrefixNode, group: str, block: int) -> None:
        """Stores a block in a node. The newest copy wins, so a repeat on a GPU meets its own rounding."""
        if node.blocks.get(group) == block:
            return
        if (group, block) in self._homes:  # stored before, when it held fewer tokens
            self._evict(group, block)
        if group in node.blocks:
            self._forget(group, node.blocks[group])
        node.blocks[group] = block
        self._keep(group, block, node, node.key)

    def _evict(self, group: str, block: int) -> None:
        node, key = self._homes[group, block]
        if group == FULL:
            self._prune(node)
        elif group == WINDOWED:
            self._forget(group, node.blocks.pop(group))
        else:
            self._forget(group, node.snapshots.pop(key))

    def _prune(self, branch: PrefixNode) -> None:
        assert branch.parent
        del branch.parent.children[branch.key]
        if not branch.parent.children and branch.parent in self._scopes:
            del self._roots[self._scopes.pop(branch.parent)]
        for node in _branch(branch):
            node.parent = None
            for group, block in node.blocks.items():
                self._forget(group, block)
            for block in node.snapshots.values():
                self._forget(RECURRENT, block)

    def _keep(self, group: str, block: int, node: PrefixNode, key: Key) -> None:
        self._homes[group, block] = node, key
        self._pools[group].keep(block)

    def _forget(self, group: str, block: int) -> None:
        del self._homes[group, block]
        self._pools[group].forget(block)


def _branch(first: PrefixNode) -> list[PrefixNode]:
    """Returns a node and all below it, each before its children."""
    nodes = [first]
    for node in nodes:
        nodes += node.children.values()
    return nodes


def _offer_tail(node: PrefixNode, tail: Key, offer: Offer) -> bool:
    """Offers the KV of less than a block of tokens after a node, and returns whether a child has it."""
    holder = next((child for key, child in node.children.items() if tail and key[: len(tail)] == tail), None)
    for group, block in holder.blocks.items() if holder else ():
        offer(state_key(group, node.digest, tail), block)
    return holder is not None


def _offer_snapshot(node: PrefixNode, tail: Key, offer: Offer, block: int | None = None) -> None:
    """Offers a snapshot, with the KV of the tokens that it has beyond the node."""
    if not tail or _offer_tail(node, tail, offer):
        offer(state_key(RECURRENT, node.digest, tail), node.snapshots[tail] if block is None else block)


def common_length(key: Key | list[int], tokens: list[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(key, tokens, strict=False)) if one != other)
    return next(differing, min(len(key), len(tokens)))
