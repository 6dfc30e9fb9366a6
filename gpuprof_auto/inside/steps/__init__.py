"""What is known of a process's steps: their source, their count, and their times."""
