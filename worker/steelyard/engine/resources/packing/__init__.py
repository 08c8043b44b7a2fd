"""`scheduler.packing: defrag`: the cost of a placement, in capacity for the sizes that the fleet runs."""
