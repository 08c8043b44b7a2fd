"""Filters, tags, policies and groups: the rules that determine which hosts are valid for a request."""
