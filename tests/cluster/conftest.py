from tests.cluster.harness import barrier, cluster, shared_cluster, short_timeout

__all__ = ["barrier", "cluster", "shared_cluster", "short_timeout"]
