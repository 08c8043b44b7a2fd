"""The config, validated and compiled. It does not depend on the hosts."""

from functools import partial

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.rules.plugins import (
    FILTER_ENTRY_POINT_GROUP,
    WEIGHER_ENTRY_POINT_GROUP,
    call_plugin,
    find_installed_plugins,
)
from steelyard.engine.rules.policies import COUNT_FIELD, Policies
from steelyard.engine.rules.tags import compile_tags
from steelyard.engine.weighers import WEIGHERS
from steelyard.engine.weighers.base import RawWeights, Weigher
from steelyard.engine.weighers.metrics import parse_ratios
from steelyard.engine.weighers.multipliers import build_multipliers
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest


class CompiledConfig:
    def __init__(self, config: Config) -> None:
        """Raise InvalidRequest for errors in `config` that its schema cannot detect."""
        self.config = config
        self.tags = compile_tags(config)
        self.policies = Policies(config)
        self.metric_ratios = parse_ratios(config.metrics.weight_setting)
        # The request fields that tag conditions read.
        self.request_fields = list({field for tag in self.tags.values() for field in tag.request_fields})
        self.reads_instance_count = COUNT_FIELD in self.policies.fields or COUNT_FIELD in self.request_fields
        self.limits_io_ops = config.filter_scheduler.max_io_ops_per_host is not None or any(
            field.name == "io_ops" for tag in self.tags.values() for field in tag.fields
        )
        weigher_plugins = [
            plugin
            for plugin in config.plugins
            if plugin.name in find_installed_plugins(WEIGHER_ENTRY_POINT_GROUP)
        ]
        # A plug-in that is not installed is treated as a filter, so calls fail instead of ignoring it.
        self.plugin_filters = [
            plugin.name
            for plugin in config.plugins
            if plugin.name in find_installed_plugins(FILTER_ENTRY_POINT_GROUP)
            or plugin not in weigher_plugins
        ]
        plugin_multipliers = {
            Weigher(plugin.name, 1.0, partial(_build_plugin_raw_weights, plugin.name)): float(
                1 if plugin.weight_multiplier is None else plugin.weight_multiplier
            )
            for plugin in weigher_plugins
        }
        self.multipliers = build_multipliers(config, plugin_multipliers)

    def check_plugins(self) -> None:
        for plugin in self.config.plugins:
            if plugin.name in {weigher.name for weigher in WEIGHERS}:
                raise InvalidRequest(f"plugins.{plugin.name}: a built-in weigher has this name")
            if plugin.name not in find_installed_plugins(
                FILTER_ENTRY_POINT_GROUP
            ) and plugin.name not in find_installed_plugins(WEIGHER_ENTRY_POINT_GROUP):
                raise InvalidRequest(f"plugins.{plugin.name}: no such filter or weigher is installed")


def _build_plugin_raw_weights(name: str, context: RequestContext) -> RawWeights:
    return RawWeights(
        lambda rows: call_plugin(WEIGHER_ENTRY_POINT_GROUP, name, context, rows).astype(float),
        is_host_local=False,
    )
