"""Input limits. Each is well above the sizes in real fleets."""

MESSAGE_BYTES = 8 * 1024 * 1024
# RabbitMQ 4 refuses messages over 16 MiB.
REPLY_BYTES = 15 * 1024 * 1024
# Levels of arrays and objects in one JSON document, the outermost included.
JSON_DEPTH = 256
CALLS_PER_MESSAGE = 1_000
INSTANCES_PER_REQUEST = 10_000
INSTANCES_PER_HOST = 10_000
HOSTS = 250_000
HOST_NAME_LENGTH = 250
NAME_LENGTH = 255
TEXT_LENGTH = 4_096
# Counters are doubles in Redis's Lua, exact to 2**53: a full host of the largest amounts stays below.
AMOUNT = 10**11
CLASSES_PER_ITEM = 64
CLASSES_PER_FLEET = 256
TRAITS = 1_024
LABELS = 256
METRICS = 256
DEVICES_PER_HOST = 64
DEVICE_ENTRIES = 16
NUMA_NODES_PER_HOST = 64
NUMA_NODES_PER_INSTANCE = 8
PAGE_SIZES_PER_NODE = 16
# CPU ids are below this.
CPUS_PER_HOST = 8_192
POOL_ENTRIES = 32
CONFIG_ITEMS = 10_000
RESERVATIONS = 10_000
WAITING_CALLS = 1_000
# Bytes of all that a request asks but its instances and host lists; each claim stores a copy.
ASK_BYTES = 16_384
ASK_BYTES_PER_REQUEST = 8 * 1024 * 1024
MOVES_PER_REQUEST = 1_000
TOTAL_CONDITION_CHARACTERS = 256 * 1024
PAGE_SIZE = 1_000
# `explain` assigns pools, devices and NUMA nodes on this many of the ranked hosts.
EXPLAINED_HOSTS = 10_000
# A call that needs more CPU time is rolled back.
CALL_CPU_TIMEOUT_S = 2.0
# Added for each instance that a call has placed, so that the largest ordinary requests finish.
CPU_TIMEOUT_PER_INSTANCE_S = 0.00008

# Duplicates of a message are idempotent within this time.
DEDUP_WINDOW_S = 120
# The broker drops messages that have been queued for longer. It must stay below DEDUP_WINDOW_S.
MESSAGE_TTL_S = 60

AUDIT_ENTRIES = 10_000
# The characters of differences after which an audit entry is truncated.
AUDIT_ENTRY_LENGTH = 2_000
# The replaced configs that are kept for rollback.
PAST_CONFIGS = 20
