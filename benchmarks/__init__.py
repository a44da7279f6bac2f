"""Benchmarks of dtrees against peer libraries. Run them with `make bench`."""
