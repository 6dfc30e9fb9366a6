"""What step logs and traces say about each rank, in one shape for report, ranks and diff."""
