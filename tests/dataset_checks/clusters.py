"""Workers for tests."""

import os

import tensorspecs as ts


def local_cluster(processes):
    """A Dask cluster of two workers, all of whose ports are on the loopback interface."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=processes,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


class Fatal(ts.Unbounded):
    """Ends the process that checks a value against it."""

    def is_in(self, val, mask=None):
        os._exit(1)
