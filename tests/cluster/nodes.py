"""Two machines, made of namespaces. They reach each other and nothing else.

Each has its own network, /dev/shm, host name, processes and ledger. Other files are shared.
"""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest

ADDRESSES = "192.0.2.1", "192.0.2.2"
RAY_PORT = 6379
_RAY_TOKEN = secrets.token_hex(32)

_BOOT = """
set -e
mount -t tmpfs none /dev/shm
echo "hosts: files" > /dev/shm/nsswitch.conf
printf '127.0.0.1 localhost\\n%s node0\\n%s node1\\n' $1 $2 > /dev/shm/hosts
for file in nsswitch.conf hosts; do mount --bind /dev/shm/$file /etc/$file; done
hostname $0
ip link set lo up
echo up
read until_the_test_ends
"""


class Node:
    def __init__(self, index, folder, sibling=None):
        self.address, self.ledger = ADDRESSES[index], folder / f"ledger{index}"
        self._log = folder / f"node{index}.log"
        user = [*sibling.enter("--user"), "unshare"] if sibling else ["unshare", "--map-root-user"]
        own = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._machine = subprocess.Popen(
            [*user, *own, "bash", "-c", _BOOT, f"node{index}", *ADDRESSES],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (said := self._machine.stdout.readline()) != "up\n":
            self.close()
            raise OSError(said)
        self.pid = psutil.Process(self._machine.pid).children()[0].pid

    def enter(self, *namespaces):
        return ["nsenter", f"--target={self.pid}", "--preserve-credentials", *namespaces]

    def start(self, *command, **env):
        """Run a command on this node. Its output goes to `log`. None unsets a variable."""
        ours = {
            "KVCACHED_DIR": str(self.ledger),
            "VLLM_HOST_IP": self.address,
            "GLOO_SOCKET_IFNAME": "eth0",
            "RAY_ADDRESS": f"{ADDRESSES[0]}:{RAY_PORT}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _RAY_TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Or Ray would find a node's address by aiming a socket at a public one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "HF_HUB_OFFLINE": "1",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        enter = self.enter("--user", "--net", "--uts", "--pid", "--mount", f"--wd={Path.cwd()}")
        with self._log.open("a") as log:
            return subprocess.Popen(
                [*enter, *map(str, command)],
                env={k: v for k, v in (os.environ | ours | env).items() if v is not None},
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def run(self, *command, **env):
        assert self.start(*command, **env).wait() == 0, self.log

    def start_ray(self, *options, python=sys.executable, **env):
        head = self.address == ADDRESSES[0]
        role = (
            ["--head", f"--port={RAY_PORT}"] if head else [f"--address={ADDRESSES[0]}:{RAY_PORT}"]
        )
        self.run(python, "-m", "tests.cluster.ray_start", self.address, *role, *options, **env)

    def looking(self):
        """Within the block, `kvcached.tenants()` and the like mean this node's ledger."""
        return mock.patch.dict(os.environ, KVCACHED_DIR=str(self.ledger))

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def close(self):
        """Its first process ends, and takes all others with it."""
        if not self._machine.stdin.closed:
            self._machine.communicate()
            print(self.log)


@contextmanager
def two_nodes(folder):
    with ExitStack() as stack:
        try:
            stack.callback((first := Node(0, folder)).close)
            stack.callback((second := Node(1, folder, first)).close)
            cable = f"ip link add name eth0 type veth peer name eth0 netns {second.pid}".split()
            subprocess.run([*first.enter("--user", "--net"), *cable], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {error}")
        for node in (first, second):
            node.run("ip", "address", "add", f"{node.address}/30", "dev", "eth0")
            node.run("ip", "link", "set", "eth0", "up")
        yield first, second
