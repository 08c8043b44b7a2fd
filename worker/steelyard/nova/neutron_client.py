"""The routed-networks prefilter: which aggregates can reach a request's networks."""

import asyncio
from urllib.parse import urlencode

from msgspec import Struct

from steelyard.messages.errors import NoValidHost
from steelyard.nova.placement_client import PlacementClient
from steelyard.nova.service_client import ResourceNotFoundError, ServiceClient
from steelyard.openstack.request_spec import NetworkRequest, RequestSpec, Uuid


class _FixedIp(Struct):
    subnet_id: Uuid


class _Port(Struct):
    network_id: str
    fixed_ips: list[_FixedIp] = []


class _Subnet(Struct):
    # Absent without Neutron's segment extension, and null on a network that is not routed.
    segment_id: Uuid | None = None


class _PortResponse(Struct):
    port: _Port


class _SubnetResponse(Struct):
    subnet: _Subnet


class _SubnetsResponse(Struct):
    subnets: list[_Subnet]


class NeutronClient(ServiceClient):
    service_name = "Neutron"

    async def fetch_network_aggregates(self, spec: RequestSpec, placement: PlacementClient) -> list[set[str]]:
        """Return, for each routed network of `spec`, the aggregates of its usable segments."""

        async def fetch_aggregates(network: NetworkRequest) -> set[str]:
            aggregate_uuids: set[str] = set()
            for segment_id in {subnet.segment_id for subnet in await self._fetch_subnets(network)}:
                if segment_id:
                    # Neutron registers each segment as a resource provider.
                    if not (segment_aggregates := await placement.fetch_provider_aggregates(segment_id)):
                        raise NoValidHost(f"network segment {segment_id} has no aggregate")
                    aggregate_uuids |= segment_aggregates
            return aggregate_uuids

        networks = set(spec.requested_networks.objects) if spec.requested_networks else ()
        try:
            return list(filter(None, await asyncio.gather(*map(fetch_aggregates, networks))))
        except ResourceNotFoundError as error:
            raise NoValidHost(f"a requested port, subnet or segment does not exist: {error}") from None

    async def check_connection(self) -> None:
        await self._get_json("/v2.0/subnets?limit=1&fields=segment_id", _SubnetsResponse)

    async def _fetch_subnets(self, network: NetworkRequest) -> list[_Subnet]:
        """Return the subnet of the port's first address if it has one, else all subnets of the network."""
        network_id = network.network_id
        if network.port_id:
            port = (await self._get_json(f"/v2.0/ports/{network.port_id}", _PortResponse)).port
            if port.fixed_ips:
                path = f"/v2.0/subnets/{port.fixed_ips[0].subnet_id}"
                return [(await self._get_json(path, _SubnetResponse)).subnet]
            network_id = port.network_id
        if network_id in (None, "", "auto", "none"):
            return []
        query = urlencode({"network_id": network_id, "fields": "segment_id"})
        return (await self._get_json(f"/v2.0/subnets?{query}", _SubnetsResponse)).subnets
