"""The tools that record a piece, behind the one interface in `backend`."""
