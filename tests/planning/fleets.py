"""Builders of small fleets."""

from steelyard.messages.codec import convert_value
from steelyard.messages.fleet_file import FleetFile
from steelyard.messages.placing import SelectDestinations
from steelyard.planning.snapshot import Snapshot


def make_host(name, vcpus, *instances, memory_mb=None, **fields):
    inventory = {"VCPU": {"total": vcpus}} | ({"MEMORY_MB": {"total": memory_mb}} if memory_mb else {})
    return {"name": name, "inventory": inventory, "instances": instances, **fields}


def make_instance(name, vcpus, /, **fields):
    return {"id": name, "resources": {"VCPU": vcpus}, **fields}


def create_snapshot(*hosts, groups=(), **config):
    return Snapshot.from_file(convert_value({"hosts": hosts, "config": config, "groups": groups}, FleetFile))


def place_instance(snapshot, name, vcpus, host_name, **fields):
    request = {"instances": [name], "resources": {"VCPU": vcpus}, "force_hosts": [host_name], **fields}
    snapshot.engine.execute("select_destinations", convert_value(request, SelectDestinations))


def get_destinations(plan):
    return {move.instance: move.destination for move in plan.moves}
