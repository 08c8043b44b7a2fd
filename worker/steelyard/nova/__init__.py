"""A drop-in replacement for OpenStack's nova-scheduler that does not import Nova.

rpc_server, oslo_messaging, transport      oslo.messaging over RabbitMQ
request, filters, server_groups            a RequestSpec, translated into constraints
hardware, numa_fitting, numa_cells, pci    NUMA cells and PCI devices, which Placement does not track
manager, claim_loop, host_selector         one request: rank, choose an allocation candidate, claim, reply
host_manager, host_state, engine_adapter   the host cache, and the engine that ranks it
host_sync, databases, placement_client     cache updates from Nova's databases and Placement
"""
