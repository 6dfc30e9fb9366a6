"""Starting the program and standing between it and its caller."""
