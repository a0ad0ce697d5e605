"""Defines the largest inputs that dpdoctor accepts. Each is well above real use, so exceeding one is a mistake."""

# That one process sees.
MOST_GPUS = 64
# Over all the nodes of a job.
MOST_GPUS_IN_A_RUN = 4096
# Blocks and spans, in one run file.
MOST_EVENTS = 10_000_000
# In bytes, both as it is stored and unpacked.
LARGEST_RUN_FILE = 512 * 2**20
# A script, or pyproject.toml.
LARGEST_SOURCE_FILE = 16 * 2**20
# Of steps, batches or anything else that an option counts.
LARGEST_COUNT = 10**9
# That an option names: 1,024 TiB.
LARGEST_SIZE = 2**50
