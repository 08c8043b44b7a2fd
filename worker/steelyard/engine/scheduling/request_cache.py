"""Compiles requests against the fleet and its config, and caches the results."""

from collections.abc import Hashable
from operator import attrgetter
from random import Random
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from steelyard.engine.resources.numa.moves import add_emulator_cpu
from steelyard.engine.resources.registry import ALLOCATOR_TYPES
from steelyard.engine.rules.context import MoveSource, RequestContext, drop_zero_amounts
from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.rules.host_fields import HostFields
from steelyard.engine.rules.policies import Overrides, RequestValues
from steelyard.engine.rules.tag_plan import TagPlan
from steelyard.engine.rules.tags import TagIndex
from steelyard.engine.scheduling.compiled_config import CompiledConfig
from steelyard.engine.scheduling.pipeline import Pipeline
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.free_capacity import FreeCapacity
from steelyard.engine.state.record_type import encode_json
from steelyard.messages import limits
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Ask

ASK_FIELDS = Ask.__struct_fields__
_get_all_fields = attrgetter(*ASK_FIELDS)
_get_fields_except_group = attrgetter(*(set(ASK_FIELDS) - {"group"}))
# The other fields affect a pipeline only through tags, or are evaluated at each decision.
_get_pipeline_fields = attrgetter(
    *(set(ASK_FIELDS) - {"project", "labels", "group", "tags", "preemptible", "priority"})
)
# The caches are cleared when their estimated size exceeds this.
# Not Final, because mypyc would inline it and a test lowers it.
MAX_CACHE_BYTES = 96 * 1024 * 1024


class CompiledRequest(NamedTuple):
    """An ask, its encoding as a claim stores it, and its pipeline."""

    ask: Ask
    encoded_ask: Raw
    pipeline: Pipeline


class RequestCache:
    def __init__(self, fleet: Fleet, rng: Random) -> None:
        self.fleet, self.rng = fleet, rng
        self._compiled_config = self._last_compiled_config = CompiledConfig(fleet.config)
        self._reset_caches()

    @property
    def compiled_config(self) -> CompiledConfig:
        if self._compiled_config.config is not self.fleet.config:
            self._compiled_config = self.compile_config(self.fleet.config)
        return self._compiled_config

    def compile_config(self, config: Config) -> CompiledConfig:
        """Raise InvalidRequest if `config` is invalid. The result is reused for an equal config."""
        if self._last_compiled_config.config != config:
            self._last_compiled_config = CompiledConfig(config)
        self._last_compiled_config.config = config
        return self._last_compiled_config

    @property
    def tag_index(self) -> TagIndex:
        self._invalidate_if_stale()
        return self._tag_index

    def compile_request(
        self, request: Ask, instance_count: int, move_source: MoveSource | None = None
    ) -> CompiledRequest:
        self._invalidate_if_stale()
        compiled_config = self._compiled_config
        # The group does not affect the pipeline, unless a plug-in reads it.
        fields = (
            _get_all_fields(request) if compiled_config.config.plugins else _get_fields_except_group(request)
        )
        cache_key = (encode_json(fields), instance_count if compiled_config.reads_instance_count else 0)
        compiled_request = self._compiled_requests.get(cache_key) if move_source is None else None
        if compiled_request is None:
            if self.cached_bytes > MAX_CACHE_BYTES:
                self._clear_requests()
            request_values = RequestValues(
                Ask(**dict(zip(ASK_FIELDS, _get_all_fields(request), strict=True))), instance_count
            )
            encoded_ask, overrides = (
                _encode_ask(request_values.ask),
                compiled_config.policies.resolve_overrides(request_values),
            )
            pipeline = self._get_pipeline(request_values, overrides, move_source)
            compiled_request = CompiledRequest(request_values.ask, encoded_ask, pipeline)
            if move_source is None and pipeline is not self._new_pipeline:
                # The key, the encoded ask and the decoded ask, whose small strings have a large overhead.
                self.cached_bytes += 500 + 16 * len(encoded_ask)
                self._compiled_requests[cache_key] = compiled_request
        elif compiled_request.ask.group != request.group:
            ask = replace(compiled_request.ask, group=request.group)
            compiled_request = CompiledRequest(ask, _encode_ask(ask), compiled_request.pipeline)
        return compiled_request

    def _invalidate_if_stale(self) -> None:
        if self._generation != self.fleet.hosts.generation:
            self._reset_caches()

    def _reset_caches(self) -> None:
        fleet, compiled_config = self.fleet, self.compiled_config
        self._generation = fleet.hosts.generation
        self._free_capacity = FreeCapacity(fleet)
        self._tag_index = TagIndex(fleet, compiled_config.tags, HostFields(fleet, self._free_capacity))
        host_multipliers = {
            multiplier.weigher.name: multiplier.resolve_for_hosts(fleet.hosts)
            for multiplier in compiled_config.multipliers
        }
        self._multipliers = {name: value for name, value in host_multipliers.items() if value is not None}
        # Those of the last decision, from which a large group's members are updated incrementally.
        self.last_members: GroupMembers | None = None
        self._clear_requests()

    def _clear_requests(self) -> None:
        self._compiled_requests: dict[Hashable, CompiledRequest] = {}
        self._pipelines: dict[Hashable, Pipeline] = {}
        self._tag_plans: dict[Hashable, TagPlan] = {}
        # A pipeline is cached at its second use, so that unique requests neither evict nor retain anything.
        self._seen_key_hashes: set[int] = set()
        self._new_pipeline_key: Hashable = None
        self._new_pipeline: Pipeline | None = None
        self.cached_bytes = 0

    def _get_pipeline(
        self, request: RequestValues, overrides: Overrides, move_source: MoveSource | None
    ) -> Pipeline:
        compiled_config, ask = self._compiled_config, request.ask
        plan_key = (overrides, *map(request.read_field, compiled_config.request_fields))
        # A plug-in may read any field of the request.
        fields = encode_json(
            _get_all_fields(ask) if compiled_config.config.plugins else _get_pipeline_fields(ask)
        )
        cache_key = (plan_key, fields, repr(move_source) if move_source else None)
        if (pipeline := self._pipelines.get(cache_key)) is not None:
            return pipeline
        pipeline = self._new_pipeline if cache_key == self._new_pipeline_key else None
        self._new_pipeline_key = self._new_pipeline = None
        if pipeline is None:
            if (tag_plan := self._tag_plans.get(plan_key)) is None:
                tag_plan = self._tag_plans[plan_key] = TagPlan(self._tag_index, overrides, request)
                self.cached_bytes += tag_plan.estimate_bytes()
            pipeline = Pipeline(self._build_context(ask, tag_plan, move_source), compiled_config)
        # Planners compare the pipelines of moves by identity, so those are cached at once.
        if (key_hash := hash(cache_key)) in self._seen_key_hashes or move_source:
            self._pipelines[cache_key] = pipeline
            self.cached_bytes += pipeline.estimate_bytes() + 16 * len(fields)
        else:
            self._seen_key_hashes.add(key_hash)
            self._new_pipeline_key, self._new_pipeline = cache_key, pipeline
            self.cached_bytes += 200
        return pipeline

    def _build_context(self, ask: Ask, tag_plan: TagPlan, move_source: MoveSource | None) -> RequestContext:
        context = RequestContext(
            self.fleet,
            self._free_capacity,
            ask,
            add_emulator_cpu(drop_zero_amounts(ask.resources or {}), ask.numa),
            self._multipliers,
            self._compiled_config.metric_ratios,
            tag_plan,
            move_source,
        )
        for allocator_type in ALLOCATOR_TYPES:
            if allocator := allocator_type.from_context(context):
                context.allocators.append(allocator)
        return context


def _encode_ask(ask: Ask) -> Raw:
    encoded_ask = encode_json(ask)
    if len(encoded_ask) > limits.ASK_BYTES:
        raise InvalidRequest(f"labels, traits, tags and entries take over {limits.ASK_BYTES:,} bytes")
    return Raw(encoded_ask)
