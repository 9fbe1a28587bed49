"""Measurements that explain where ircomp's speed comes from."""
