"""Stored records, and the columns and counters that follow from them."""
