"""Generates RabbitMQ users and Redis ACLs with the least privileges for each role."""
