"""nova-scheduler with one correction: each fit starts from the requested NUMA topology, as on a compute node.

Nova's fitting modifies the topology in place, and nova-scheduler reuses it for the next allocation candidate
and the next instance.
"""

from nova.cmd import scheduler


def main():
    from nova.scheduler.host_manager import HostState
    from nova.virt import hardware

    fit_instance, consume_request = hardware.numa_fit_instance_to_host, HostState._locked_consume_from_request

    def fit_copy(host_topology, guest_topology, *args, **kwargs):
        return fit_instance(host_topology, guest_topology and guest_topology.obj_clone(), *args, **kwargs)

    def consume_copy(host, spec):
        consume_request(host, spec.obj_clone())

    hardware.numa_fit_instance_to_host, HostState._locked_consume_from_request = fit_copy, consume_copy
    return scheduler.main()
