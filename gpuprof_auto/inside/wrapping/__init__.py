"""Running scopes around a callable of any kind, without changing what its caller sees."""
