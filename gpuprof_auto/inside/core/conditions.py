"""The bits of a scope's `when`. Its Python runs only while one of them holds."""

NEVER = 0
ALWAYS = 1
PROFILING = 2  # any torch profiler runs
MARKING = 4  # RPD takes roctx ranges
LOGGING = 8
NO_LOG_YET = 16
NO_RANK_YET = 32
HAS_DEVICE = 64
HAS_DRAFTS = 128
LOAD_IS_DUE = 256

TRACING = PROFILING | MARKING
