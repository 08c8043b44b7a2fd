"""`explain`: filters and ranks hosts as `select_destinations` does, without a claim."""

import numpy as np

from steelyard.engine.operations.select_destinations import PlacementAttempt
from steelyard.engine.scheduling.candidates import Candidate
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.scheduling.ranking import Ranker
from steelyard.engine.scheduling.rejections import collect_rejections, count_by_reason
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.placing import Explain, Explanation, RankedHost


def explain_placement(request_cache: RequestCache, transaction: Transaction, request: Explain) -> Explanation:
    attempt = PlacementAttempt(request_cache, transaction, request)
    pending = attempt.partition_instances(None)
    with attempt.exclude_instance_parts(pending[-1][1]):
        host_constraints = attempt.prepare_next_instance(pending)
        pipeline, excluded_rows = attempt.compiled_request.pipeline, []
        ranked: list[RankedHost] = []
        valid_count = 0
        if not request.reservation:
            ranker, rows, weights = pipeline.rank_hosts(host_constraints, request.limit)
            valid_count = ranker.count_valid_hosts()
            if top_hosts := [
                Candidate(row, weight, {}, [], False) for row, weight in zip(rows, weights, strict=True)
            ]:
                ranked = _build_ranked_hosts(transaction, pipeline, host_constraints, ranker, top_hosts)
        if not valid_count and (request.reservation or request.preempt):
            search, candidates = attempt.search_candidates(
                pending, host_constraints, limits.HOSTS, max(request.limit, 1)
            )
            if top_hosts := candidates[: request.limit]:
                ranked = _build_ranked_hosts(
                    transaction, pipeline, host_constraints, search.ranker, top_hosts
                )
            valid_count = len(candidates)
            host_constraints = search.add_reservation_filter()
            excluded_rows = [candidate.row for candidate in candidates]
        rejections = collect_rejections(pipeline, host_constraints, excluded_rows)
    transaction.roll_back()
    return Explanation(ranked, count_by_reason(rejections), valid_count, rejections)


def _build_ranked_hosts(
    transaction: Transaction,
    pipeline: Pipeline,
    host_constraints: HostConstraints,
    ranker: Ranker,
    top_hosts: list[Candidate],
) -> list[RankedHost]:
    context, members = pipeline.context, host_constraints.members
    rows = np.array([candidate.row for candidate in top_hosts], np.intp)
    scores_by_weigher = ranker.compute_scores(rows.tolist())
    weighs_devices = any(term.weigher.name == "device" for term in ranker.terms)
    zero_scores = {name: 0.0 for name in context.multipliers if name != "device" or weighs_devices}
    member_counts = members.count_members(rows).astype(int).tolist() if members else []
    ranked_hosts = []
    for rank, ((row, weight, override, victims, _), notes) in enumerate(
        zip(top_hosts, context.tag_plan.build_notes(rows), strict=True)
    ):
        context.fleet.deadline.check_expiry()
        # Adding 0 turns -0.0 into 0.0.
        weighted_scores = zero_scores | {name: scores[rank] + 0 for name, scores in scores_by_weigher.items()}
        host = RankedHost(context.fleet.hosts.names[row], weight, weighted_scores, notes)
        if members and (count := member_counts[rank]):
            notes.append(
                f"{members.group.policy} group {members.group.name} has {count} in this {members.group.scope}"
            )
        host.preempted = tuple(sorted(victim.name for victim in victims))
        ranked_hosts.append(host)
        if rank >= limits.EXPLAINED_HOSTS:
            continue
        with transaction.override_usage(override):
            for term in ranker.terms:
                if term.raw_weights.describe_host:
                    notes += term.raw_weights.describe_host(row)
            for allocator in context.allocators:
                allocator.explain_host(row, host)
    return ranked_hosts
