"""Input past these limits is refused at once. `docs/limits.md` lists them for users."""

CONFIG_BYTES = 16 * 2**20
CONFIG_DEPTH = 32
CONFIG_VALUES = 1_000_000
TRACE_BYTES = 4 * 2**30
JSON_BYTES = 512 * 2**20
LINE_CHARS = 16 * 2**20
REQUESTS = 5_000_000
TOKENS = 16 * 2**20
TURNS = 10_000
IMAGES_PER_REQUEST = 4096
SECONDS = 10 * 365 * 86_400
ENGINES = 4096
GRID_RUNS = 100_000
NUMERIC_BYTES = 8 * 2**30
BODY_BYTES = 8 * 2**20  # of a request to `serve`
SCHEDULER_SECONDS = 5  # for one call; past it, the scheduler is taken to loop for ever
