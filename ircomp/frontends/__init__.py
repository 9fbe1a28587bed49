"""Each front end reads one format and builds its ops with ``ircomp.lib``."""
