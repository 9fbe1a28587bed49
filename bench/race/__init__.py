"""Timing ircomp beside other engines."""
