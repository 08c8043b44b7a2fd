"""Serves the wire methods: as a worker on RabbitMQ and Redis, or in memory."""
