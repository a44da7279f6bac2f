"""Tree growth: histograms, split search, row partitioning and growth policies."""
