"""What is particular to Linux: the runtime of every library, and linking."""
