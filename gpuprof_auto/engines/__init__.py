"""One probe table for each engine, and its hooks. They import nothing of ours, as another package's would."""
