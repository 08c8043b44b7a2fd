"""AMQP: the topology, connections with failover, a buffered reader and writer, and the consumer."""
