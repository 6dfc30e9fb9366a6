"""The run directory's formats: the inside half writes them, the outside half reads them."""
