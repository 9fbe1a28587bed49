"""Searches for wrong results and leaks that take too long for the tests."""
