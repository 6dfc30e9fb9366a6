"""Finding the functions that probe tables name, and wrapping them."""
