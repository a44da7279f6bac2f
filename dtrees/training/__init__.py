"""The runtime that every trainer shares: worker contexts, labels, statistics and bin fitting."""
