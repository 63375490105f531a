"""`ray start` for a node with the given address, without the parts that look outside."""

import sys

if __name__ == "__main__":
    from ray._private import node, ray_constants, services
    from ray.scripts.scripts import start

    address, *options = sys.argv[1:]
    # Even with the dashboard and usage statistics off, this process asks clouds' metadata servers.
    node.Node.start_api_server = lambda *args, **kwargs: None
    services.get_node_ip_address = lambda *args: address
    ray_constants.ENABLE_RAY_CLUSTER = True
    small = ["--num-cpus=2", "--object-store-memory=100000000", "--temp-dir=/dev/shm/ray"]
    start([f"--node-ip-address={address}", *small, *options])
