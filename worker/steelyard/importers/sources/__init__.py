"""One reader for each kind of export. A reader adds records to `Exports` and merges nothing."""
