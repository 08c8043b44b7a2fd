"""Messages captured from Nova 34, and an in-memory fleet."""

import json
import uuid
from pathlib import Path

import pytest

from steelyard.nova import oslo_messaging
from steelyard.nova.allocation_candidates import CandidateFinder
from steelyard.nova.host_manager import HostManager
from steelyard.nova.host_selector import HostSelector
from steelyard.nova.host_state import ComputeNode
from steelyard.nova.placement_client import Provider, ProviderUsage
from steelyard.nova.request import translate_request_spec
from steelyard.nova.server_groups import AffinityConstraints
from steelyard.nova.settings import Settings
from steelyard.openstack.nova_conf import NovaConf
from steelyard.openstack.request_spec import Aggregate, SelectArguments, parse_arguments

CAPTURE_DIRECTORY = Path(__file__).parents[2] / "tests/benchmarks/nova-samples"


def make_uuid(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


class NovaSamples:
    @staticmethod
    def load_capture(name):
        return json.loads((CAPTURE_DIRECTORY / f"{name}.json").read_text())

    @staticmethod
    def encode_body(capture):
        """The captures show the inner JSON decoded."""
        return json.dumps(
            {"oslo.version": "2.0", "oslo.message": json.dumps(capture["oslo.message"])}
        ).encode()

    @classmethod
    def build_spec(cls, specs=None, image=None, flavor=None, **fields):
        """The captured request, with some of its fields changed."""
        capture = cls.load_capture("request-1-instance")
        data = capture["oslo.message"]["args"]["spec_obj"]["nova_object.data"]
        data["flavor"]["nova_object.data"].update(flavor or {}, extra_specs=specs or {})
        data["image"]["nova_object.data"]["properties"]["nova_object.data"].update(image or {})
        data.update(fields)
        return parse_arguments(
            oslo_messaging.parse_message(cls.encode_body(capture)).args, SelectArguments
        ).spec_obj

    @staticmethod
    def parse_conf(text=""):
        conf = NovaConf()
        conf.add_source(text, "nova.conf")
        return conf


class InMemoryFleet:
    def __init__(self, config=""):
        self.settings = Settings.from_conf(NovaSamples.parse_conf(config))
        self.host_manager = HostManager(self.settings)

    def add_host(
        self, name, *, cell="cell1", traits=(), capacity_mb=65536, pcpus=0, is_active=True, **columns
    ):
        columns = {
            "vcpus_total": 16,
            "total_usable_ram_mb": 65536,
            "free_ram_mb": 65536,
            "total_usable_disk_gb": 1000,
            "free_disk_mb": 1024000,
            "supported_instances": [["x86_64", "kvm", "hvm"]],
            **columns,
        }
        host_manager, root_uuid = self.host_manager, make_uuid(name)
        host_manager.update_nodes(
            [
                ComputeNode(
                    uuid=root_uuid, cell_uuid=make_uuid(cell), host=name, hypervisor_hostname=name, **columns
                )
            ]
        )
        host_manager.update_service_status([host_manager.hosts[root_uuid]], [name] if is_active else [])
        host_manager.update_host_mappings({host.node.host for host in host_manager.hosts.values()})
        usages = {
            "VCPU": ProviderUsage(64, 0),
            "MEMORY_MB": ProviderUsage(capacity_mb, 0),
            "DISK_GB": ProviderUsage(1000, 0),
            **({"PCPU": ProviderUsage(pcpus, 0)} if pcpus else {}),
        }
        host_manager.update_provider_tree(
            root_uuid, {root_uuid: Provider(usages, frozenset(traits), root_uuid)}
        )
        return host_manager.hosts[root_uuid]

    def add_aggregate(self, *hosts, **metadata):
        aggregate_id = len(self.host_manager.aggregates)
        self.host_manager.set_aggregates(
            [
                *self.host_manager.aggregates.values(),
                Aggregate(aggregate_id, f"a{aggregate_id}", list(hosts), metadata),
            ]
        )

    def create_selector(self, spec, affinity=None):
        """It has no Placement, which a request for plain amounts must not need."""
        request = translate_request_spec(spec, self.settings, self.host_manager)
        candidate_finder = CandidateFinder(request, self.host_manager, None, use_cache=True)
        return HostSelector(request, affinity or AffinityConstraints(), self.host_manager, candidate_finder)

    def get_eligible_hosts(self, **overrides):
        return sorted(
            host.node.host
            for host in self.create_selector(NovaSamples.build_spec(**overrides)).find_eligible_hosts()
        )

    async def place_instances(self, count=1, affinity=None, **overrides):
        instances = [str(uuid.uuid4()) for _ in range(count)]
        selections = await self.create_selector(NovaSamples.build_spec(**overrides), affinity).select_hosts(
            instances, {}
        )
        return selections and [selection.host.node.host for selection in selections]


@pytest.fixture
def nova():
    return NovaSamples


@pytest.fixture
def fleet_factory():
    return InMemoryFleet
