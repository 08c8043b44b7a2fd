"""Sends requests as nova-conductor does, with Nova's own objects and its unpatched SchedulerAPI."""

import uuid

from tests.benchmarks import nova_peer as peer
from tests.nova_integration.placement_api import get_allocations


class Conductor:
    def __init__(self, stack):
        self.stack, self.client = stack, peer.NovaClient(stack)
        self.objects, self.api = self.client.objects, self.client.api
        self._requested_instances = []

    def build_request(
        self, count=1, *, specs=None, flavor=None, image=None, group=None, hints=None, **fields
    ):
        """`group` is (policy, {other member: host}) or (policy, {other member: host}, max_per_host)."""
        from nova.virt import hardware

        policy, members, max_per_host = (*group, None)[:3] if group else (None, {}, None)
        spec, instances = self.client.build_request(count, group_policy=policy)
        spec.flavor.update({**(flavor or {}), "extra_specs": specs or {}})
        for key, value in (image or {}).items():
            setattr(spec.image.properties, key, value)
        spec.numa_topology = hardware.numa_get_constraints(spec.flavor, spec.image)
        if policy:
            spec.instance_group.members = [*instances, *members]
            spec.instance_group.hosts = sorted(set(filter(None, members.values())))
            spec.instance_group._rules = {"max_server_per_host": str(max_per_host)} if max_per_host else {}
        spec.scheduler_hints.update(hints or {})
        for key, value in fields.items():
            setattr(spec, key, value)
        self._requested_instances += instances
        return spec, instances

    def build_destination(self, cell=None, **fields):
        if cell:
            url = self.stack.get_database_url(cell)
            name = cell.removeprefix("nova_")
            mapping = {"name": name, "transport_url": self.stack.transport_url, "database_connection": url}
            fields["cell"] = self.objects.CellMapping(
                uuid=str(uuid.uuid5(uuid.NAMESPACE_OID, name)), **mapping
            )
        return self.objects.Destination(**fields)

    def add_pci_request(self, request, count, device_type):
        """Add an alias for `count` GPUs, as the API does with `pci_in_placement`."""
        objects, request_id = self.objects, str(uuid.uuid4())
        pci_spec = [{"vendor_id": "10de", "product_id": "20b5", "dev_type": device_type}]
        alias = objects.InstancePCIRequest(
            count=count, spec=pci_spec, alias_name="a100", request_id=request_id
        )
        request[0].pci_requests.requests.append(alias)
        request[0].requested_resources += [
            objects.RequestGroup(requester_id=f"{request_id}-{index}", resources={"CUSTOM_PCI_10DE_20B5": 1})
            for index in range(count)
        ]
        return request

    def select_destinations(self, request):
        return self.client.select_destinations(*request)

    def select_hosts(self, *args, **kwargs):
        """Build and send a request, and return the host of each instance."""
        return [row[0].service_host for row in self.select_destinations(self.build_request(*args, **kwargs))]

    def delete_instances(self, instances, selections):
        """Release the claims and notify the schedulers, as nova-compute does."""
        peer.release_claims(self.stack, instances)
        for instance, row in zip(instances, selections, strict=True):
            self.api.delete_instance_info(self.client.create_context(), row[0].service_host, instance)

    def get_allocated_instances(self, instances):
        return [instance for instance in instances if get_allocations(self.stack, instance)]

    def release_all_instances(self):
        """Release the claims without notifying the schedulers, as the conductor does."""
        peer.release_claims(self.stack, self._requested_instances)
        self._requested_instances.clear()
