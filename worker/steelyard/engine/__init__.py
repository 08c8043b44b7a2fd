"""The scheduler itself: no I/O, no clock, no global randomness.

Each layer imports only those below it:

    api          the only module that code outside the engine imports
    operations/  one handler for each method; each records its effect in a Transaction
    scheduling/  from a request to the best hosts
    weighers/    one module for each weigher
    resources/   one allocator for each type of resource
    rules/       the compiled config: tags, groups, filters
    conditions/  the `when` language
    state/       stored records, and the numpy columns derived from them
"""
