"""``install`` puts this folder on ``sys.path``, which workers that are spawned inherit."""
