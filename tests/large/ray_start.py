"""`ray start`, for a test: python ray_start.py ADDRESS RESOURCE [options]. It addresses only the cluster.

As it is shipped, Ray finds its own address by opening a socket to a public DNS server. Its head also probes
clouds' metadata addresses and reports that usage statistics are off. No setting stops these on a cluster.
"""

import contextlib
import json
import os
import sys
import time

# The node's other processes then never look for their address: they are told it.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")


def main(address, resource, *options):
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    ray_constants.ENABLE_RAY_CLUSTER = True
    assert services.node_ip_address_from_perspective
    services.node_ip_address_from_perspective = lambda *_: address
    start_process, get_node = services.start_ray_process, services.get_node

    def start_without_usage_statistics(command, kind, *rest, **named):
        if kind == ray_constants.PROCESS_TYPE_DASHBOARD:
            # `serve deploy` needs only this part of the dashboard.
            command[command.index("--modules-to-load=UsageStatsHead")] = "--modules-to-load=ServeHead"
            command.remove("--disable-frontend")
        return start_process(command, kind, *rest, **named)

    def get_node_patiently(*arguments):
        """Ray gives a node 30 s to start, which a busy machine can miss."""
        for _ in range(600):
            with contextlib.suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.2)
        return get_node(*arguments)

    services.start_ray_process, services.get_node = start_without_usage_statistics, get_node_patiently
    head = ["--include-dashboard=false", "--no-monitor"] if "--head" in options else []
    # On finding a TPU, Ray would ask Google's metadata server about it.
    own = ["--block", f"--node-ip-address={address}", f"--resources={json.dumps({'TPU': 0, resource: 8})}"]
    scripts.start([*own, *head, *options])


if __name__ == "__main__":
    main(*sys.argv[1:])
