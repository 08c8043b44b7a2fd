"""Weighs the members of the request's soft group in each host's scope."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.state.columns import Operand
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_group_weights(context: RequestContext, members: GroupMembers) -> RawWeights:
    """Return the raw values for one decision. They scale to 100, so that no large host outweighs them."""
    counts = members.compute_soft_counts()
    return RawWeights(
        (Operand(counts, 1.0 if members.is_affinity else -1.0),),
        max_score=1.0 if context.uses_nova_scoring else 100.0,
        min_step=members.get_soft_count_step() / max(counts.item(counts.argmax()), 1e-9),
    )


# Requests that differ only in their group share a pipeline, which calls `build_group_weights` instead.
SOFT_AFFINITY = Weigher(
    "soft_affinity", 1.0, lambda _: None, "ServerGroupSoftAffinityWeigher", is_strict=True
)
SOFT_ANTI_AFFINITY = Weigher(
    "soft_anti_affinity", 1.0, lambda _: None, "ServerGroupSoftAntiAffinityWeigher", is_strict=True
)
SOFT_WEIGHERS = {"soft-affinity": SOFT_AFFINITY, "soft-anti-affinity": SOFT_ANTI_AFFINITY}
