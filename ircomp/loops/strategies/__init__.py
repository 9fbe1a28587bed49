"""The ways to compute a contraction."""
