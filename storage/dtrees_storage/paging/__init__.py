"""Paging of per-block arrays between a memory budget and the scratch disks."""
