"""Bringing kvcached along to the processes that vLLM starts through Ray."""

import inspect
import os
from collections.abc import Callable
from importlib import metadata
from typing import Any

from vllm.v1.engine.core import EngineCore

from kvcached.engine import seams
from kvcached.errors import Unsupported

_SWITCHES = ("ENABLE_KVCACHED", "KVCACHED_CPU")


def start_executor(original: Callable[..., None], executor: Any, config: Any) -> None:
    """Wraps `Executor.__init__`."""
    if config.parallel_config.data_parallel_backend == "ray":
        _inherit(EngineCore, seams.INIT_KV_CACHES.path.rpartition(".")[2])
    if executor.uses_ray:
        from vllm.v1.executor.ray_utils import initialize_ray_cluster

        parallel = config.parallel_config
        # vLLM copies our other variables, where a node has none of its own. It would do the same
        # for these, but too late to choose the platform, and a node must not opt out.
        environment = dict(parallel.ray_runtime_env or {})
        switches = {name: os.environ.get(name, "") for name in _SWITCHES}
        environment["env_vars"] = environment.get("env_vars", {}) | switches
        parallel.ray_runtime_env = environment
        initialize_ray_cluster(parallel)
        _check_nodes([parallel.placement_group], environment)
    original(executor, config)


def place_engines(original: Callable[..., Any], config: Any) -> Any:
    """Wraps the placing of data-parallel engines, which would run stock without a word."""
    groups, local_ranks = original(config)
    _check_nodes(groups, {})
    return groups, local_ranks


def variables_to_copy(original: Callable[..., set[str]], *args: Any, **kwargs: Any) -> set[str]:
    """Wraps the choice of variables for data-parallel engines."""
    ours = {name for name in os.environ if name in _SWITCHES or name.startswith("KVCACHED_")}
    return original(*args, **kwargs) | ours


def _inherit(base: Any, name: str) -> None:
    """Ray gives an actor's class its own copy of each method, made before we wrap the original."""
    for derived in base.__subclasses__():
        copy = vars(derived).get(name)
        if copy and inspect.unwrap(copy) is inspect.unwrap(getattr(base, name)):
            delattr(derived, name)
        _inherit(derived, name)


def _check_nodes(groups: list[Any], environment: dict[str, Any]) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Local, so that Ray sends its code, and not its name in a package that may be missing.
    def installed_version() -> str | None:
        try:
            return metadata.version("kvcached")
        except metadata.PackageNotFoundError:
            return None

    ray.get([group.ready() for group in groups])
    tables = map(ray.util.placement_group_table, groups)
    nodes = sorted({node for table in tables for node in table["bundles_to_node_id"].values()})
    task = ray.remote(num_cpus=0, runtime_env=environment)(installed_version)
    calls = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in nodes
    ]
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    ours = installed_version()
    for node, theirs in zip(nodes, ray.get(calls), strict=True):
        if theirs != ours:
            has = f"has kvcached {theirs}" if theirs else "lacks kvcached"
            raise Unsupported(
                f"The Ray node {addresses[node]} {has}. Install kvcached {ours} on every node, "
                "or unset ENABLE_KVCACHED."
            )
