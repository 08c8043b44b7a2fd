"""The decoded reservations and preemptions of a fleet, with their indexes. Treat the records as read-only."""

from steelyard.engine.state.records import Preemption, Reservation, ReservedBlocks


class AdmissionTable:
    def __init__(self) -> None:
        self.reservations: dict[str, Reservation] = {}
        # By reservation name, then host key.
        self.blocks: dict[str, dict[str, ReservedBlocks]] = {}
        self.preemptions: dict[str, Preemption] = {}
        # By host key.
        self.reservation_names_by_host: dict[str, set[str]] = {}
        self.preemption_ids_by_host: dict[str, set[str]] = {}
        # By instance id.
        self.preemption_id_by_claim: dict[str, str] = {}
        self.preemption_id_by_victim: dict[str, str] = {}

    def get_blocks(self, reservation: str, host: str) -> ReservedBlocks | None:
        return self.blocks[reservation].get(host) if reservation in self.blocks else None

    def has_host(self, host: str) -> bool:
        return host in self.reservation_names_by_host or host in self.preemption_ids_by_host

    def index_blocks(self, blocks: ReservedBlocks, sign: int) -> None:
        """Add `blocks` if `sign` is positive, else remove them."""
        update_index(self.reservation_names_by_host, blocks.host, blocks.reservation, sign)
        if sign > 0:
            self.blocks.setdefault(blocks.reservation, {})[blocks.host] = blocks
        else:
            del self.blocks[blocks.reservation][blocks.host]
            if not self.blocks[blocks.reservation]:
                del self.blocks[blocks.reservation]

    def index_preemption(self, preemption_id: str, preemption: Preemption, sign: int) -> None:
        """Add `preemption` if `sign` is positive, else remove it."""
        update_index(self.preemption_ids_by_host, preemption.host, preemption_id, sign)
        if sign > 0:
            self.preemptions[preemption_id] = preemption
        else:
            del self.preemptions[preemption_id]
        for index, names in (
            (self.preemption_id_by_claim, preemption.claims),
            (self.preemption_id_by_victim, preemption.victims),
        ):
            for name in names:
                if sign > 0:
                    index[name] = preemption_id
                # Records are applied in any order, so a later preemption may have taken the entry.
                elif index.get(name) == preemption_id:
                    del index[name]


def update_index(index: dict[str, set[str]], key: str, name: str, sign: int) -> None:
    """Add `name` to the set of `key` if `sign` is positive, else remove it. Empty sets are deleted."""
    if sign > 0:
        index.setdefault(key, set()).add(name)
    else:
        index[key].remove(name)
        if not index[key]:
            del index[key]
