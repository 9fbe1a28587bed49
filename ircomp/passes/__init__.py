"""Module in, module out. Passes apply plans; ``ircomp.pipeline`` puts them in order."""
