"""Assigns each node of a guest to a different node of a host. No function here changes its arguments."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from steelyard.engine.resources.numa.guest import GuestNode, GuestTopology
from steelyard.engine.resources.numa.nodes import build_node_use, find_shortage, select_page_size
from steelyard.engine.state.numa_topology import HostTopology, NodeState
from steelyard.messages.numa import NumaUse

# Whether a set of node ids is acceptable. It must also accept every superset of a set that it accepts.
NodeSetPredicate = Callable[[frozenset[int]], bool]


def fit_topology(
    host: HostTopology,
    guest: GuestTopology,
    *,
    nodes: Sequence[NodeState] | None = None,
    accepts_nodes: NodeSetPredicate | None = None,
    check_deadline: Callable[[], None] | None = None,
) -> tuple[NumaUse, ...] | None:
    """Return what each node of `guest` takes on `host`, in the guest's order, or None if nothing fits.

    `nodes` are the host's nodes in order of preference; by default, by id. `accepts_nodes` constrains
    the set of selected nodes. `check_deadline` is called at each backtracking step.
    """
    selected_nodes = find_nodes(host, guest, nodes or host.nodes, accepts_nodes, check_deadline)
    return None if selected_nodes is None else build_uses(host, guest, selected_nodes)


def find_nodes(
    host: HostTopology,
    guest: GuestTopology,
    nodes: Sequence[NodeState],
    accepts_nodes: NodeSetPredicate | None = None,
    check_deadline: Callable[[], None] | None = None,
) -> list[NodeState] | None:
    """Return the host node of each guest node that `fit_topology` would select, or None."""
    if len(guest.nodes) > len(nodes) or (host.unpinned_pcpus > 0 and guest.pin_count):
        return None
    guest_node, node_count = guest.nodes[0], len(guest.nodes)
    if guest.is_uniform:
        # Try the first candidates. Only a constraint on the set can make a search necessary.
        selected = []
        for node in nodes:
            if is_candidate(host, node, guest_node):
                selected.append(node)
                if len(selected) == node_count:
                    break
        else:
            return None
        if satisfies_set_constraints(host, guest, selected, accepts_nodes):
            return selected
    return _NodeSearch(host, guest, nodes, accepts_nodes, check_deadline).find_assignment()


def build_uses(host: HostTopology, guest: GuestTopology, nodes: Sequence[NodeState]) -> tuple[NumaUse, ...]:
    """Return what each guest node takes on its node of `nodes`, with as much of `attached` as they have."""
    uses = [build_node_use(node, guest_node) for node, guest_node in zip(nodes, guest.nodes, strict=True)]
    for name in guest.list_attached_classes() if host.attached_classes else ():
        available = [max(node.free.get(name, 0), 0) for node in nodes]
        requested = [dict(guest_node.attached).get(name, 0) for guest_node in guest.nodes]
        amounts = list(map(min, available, requested, strict=True))
        remaining = dict(guest.attached).get(name, 0) + sum(requested) - sum(amounts)
        for index, use in enumerate(uses):
            extra_amount = min(remaining, available[index] - amounts[index])
            remaining -= extra_amount
            if amount := amounts[index] + extra_amount:
                uses[index] = replace(use, resources=use.resources | {name: amount})
    return tuple(uses)


def drop_attached_classes(guest: GuestTopology, except_classes: Collection[str] = ()) -> GuestTopology:
    """Return `guest` without the requirement that other classes than `except_classes` be local."""

    def filter_amounts(amounts: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
        return tuple(item for item in amounts if item[0] in except_classes)

    nodes = tuple(node._replace(attached=filter_amounts(node.attached)) for node in guest.nodes)
    return GuestTopology(nodes, filter_amounts(guest.attached))


def is_candidate(host: HostTopology, node: NodeState, guest_node: GuestNode) -> bool:
    if find_shortage(node, guest_node):
        return False
    for name, amount in guest_node.attached:
        if name in host.attached_classes and node.free.get(name, 0) < amount:
            return False
    return True


def satisfies_set_constraints(
    host: HostTopology,
    guest: GuestTopology,
    nodes: Sequence[NodeState],
    accepts_nodes: NodeSetPredicate | None,
) -> bool:
    """Return whether the candidates `nodes`, one per guest node, meet the rules that span nodes."""
    if host.attached_classes and has_attached_shortage(host, guest, nodes):
        return False
    if host.free_small_mb < guest.memory_mb:
        small_mb = sum(map(_get_small_page_mb, nodes, guest.nodes, strict=True))
        if small_mb > max(host.free_small_mb, 0):
            return False
    return accepts_nodes is None or accepts_nodes(frozenset(node.id for node in nodes))


def has_attached_shortage(host: HostTopology, guest: GuestTopology, nodes: Sequence[NodeState]) -> bool:
    """Return whether `nodes` together have too little of a class in `guest.attached`."""
    for name, amount in guest.attached:
        if name in host.attached_classes:
            required = amount + sum(dict(guest_node.attached).get(name, 0) for guest_node in guest.nodes)
            if sum(max(node.free.get(name, 0), 0) for node in nodes) < required:
                return True
    return False


def _get_small_page_mb(node: NodeState, guest_node: GuestNode) -> int:
    is_small = guest_node.memory_mb and select_page_size(node, guest_node) == node.small_page_kb
    return guest_node.memory_mb if is_small else 0


class _NodeSearch:
    """Depth-first search over the guest's nodes. It prunes only after the first descent has failed."""

    def __init__(
        self,
        host: HostTopology,
        guest: GuestTopology,
        nodes: Sequence[NodeState],
        accepts_nodes: NodeSetPredicate | None,
        check_deadline: Callable[[], None] | None,
    ) -> None:
        self._host, self._guest = host, guest
        self._accepts_nodes, self._check_deadline = accepts_nodes, check_deadline
        candidates = {
            guest_node: [node for node in nodes if is_candidate(host, node, guest_node)]
            for guest_node in set(guest.nodes)
        }
        self._candidates = [candidates[guest_node] for guest_node in guest.nodes]
        self._failed_states: set[tuple[frozenset[NodeState], int]] = set()

    def find_assignment(self) -> list[NodeState] | None:
        return self._extend_assignment([]) if all(self._candidates) else None

    def _extend_assignment(self, selected: list[NodeState]) -> list[NodeState] | None:
        if len(selected) == len(self._candidates):
            if satisfies_set_constraints(self._host, self._guest, selected, self._accepts_nodes):
                return selected
            self._failed_states.add(self._build_state(selected))
            return None
        for node in self._candidates[len(selected)]:
            if node not in selected:
                extended = [*selected, node]
                if self._failed_states and self._build_state(extended) in self._failed_states:
                    continue
                if assignment := self._extend_assignment(extended):
                    return assignment
                if self._is_infeasible(selected):
                    break
        self._failed_states.add(self._build_state(selected))
        return None

    def _build_state(self, selected: list[NodeState]) -> tuple[frozenset[NodeState], int]:
        return frozenset(selected), sum(map(_get_small_page_mb, selected, self._guest.nodes, strict=False))

    def _is_infeasible(self, selected: list[NodeState]) -> bool:
        """Return whether bounds prove that no assignment starts with `selected`."""
        if self._check_deadline:
            self._check_deadline()
        host, guest = self._host, self._guest
        remaining = [
            [node for node in candidates if node not in selected]
            for candidates in self._candidates[len(selected) :]
        ]
        if not has_perfect_matching(remaining):
            return True
        small_mb = self._build_state(selected)[1] + sum(
            min(_get_small_page_mb(node, guest_node) for node in candidates)
            for candidates, guest_node in zip(remaining, guest.nodes[len(selected) :], strict=True)
        )
        reachable = list({node for candidates in remaining for node in candidates})
        for name, _ in guest.attached:
            reachable.sort(key=lambda node: node.free.get(name, 0), reverse=True)
            best_nodes = selected + reachable[: len(remaining)]
            if has_attached_shortage(host, drop_attached_classes(guest, (name,)), best_nodes):
                return True
        return small_mb > max(host.free_small_mb, 0) or not (
            self._accepts_nodes is None
            or self._accepts_nodes(frozenset(node.id for node in selected + reachable))
        )


def has_perfect_matching(candidates: list[list[NodeState]]) -> bool:
    """Return whether each list of `candidates` can have a node of its own, by augmenting paths."""
    index_by_node: dict[NodeState, int] = {}

    def add_to_matching(index: int, visited: set[NodeState]) -> bool:
        for node in candidates[index]:
            if node not in visited:
                visited.add(node)
                if node not in index_by_node or add_to_matching(index_by_node[node], visited):
                    index_by_node[node] = index
                    return True
        return False

    return all(add_to_matching(index, set()) for index in range(len(candidates)))
