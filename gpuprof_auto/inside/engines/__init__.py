"""One probe table and one small module per engine."""
