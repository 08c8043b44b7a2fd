"""Reports of hosts with NUMA nodes."""

GIB_PAGES = "1048576"


def build_node(node_id, *, shared=1, dedicated=2, threads=2, memory_mb=None, resources=None):
    """Return a node with `shared` and `dedicated` cores. Its CPU ids start at 100 x `node_id`."""
    cores = [
        [100 * node_id + core * threads + thread for thread in range(threads)]
        for core in range(shared + dedicated)
    ]
    return {
        "id": node_id,
        "shared_cpus": [cpu for core in cores[dedicated:] for cpu in core],
        "dedicated_cpus": [cpu for core in cores[:dedicated] for cpu in core],
        "siblings": cores,
        "memory_mb": memory_mb or {"4": 8192},
        "resources": resources or {},
    }


def build_numa_host(name, *nodes, vcpu_ratio=1.0, memory_ratio=1.0, **fields):
    """Return a report whose inventory is the sum of `nodes`; by default, of two default nodes."""
    nodes = nodes or (build_node(0), build_node(1))
    inventory = {
        "VCPU": {"total": sum(len(node["shared_cpus"]) for node in nodes), "allocation_ratio": vcpu_ratio},
        "PCPU": {"total": sum(len(node["dedicated_cpus"]) for node in nodes)},
        "MEMORY_MB": {
            "total": sum(sum(node["memory_mb"].values()) for node in nodes),
            "allocation_ratio": memory_ratio,
        },
    }
    for resource_class in {resource_class for node in nodes for resource_class in node["resources"]}:
        inventory[resource_class] = {"total": sum(node["resources"].get(resource_class, 0) for node in nodes)}
    return {"name": name, "inventory": inventory, "numa_nodes": list(nodes), **fields}
