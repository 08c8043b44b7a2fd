"""Everything on the wire and in the config, as msgspec structs. Imports nothing else of ours."""
