"""Decisions as plain data: fusion groups, schedules, tiles and buffers. Nothing here changes IR."""
