import pytest

from tests.support.simulated import SimulatedEngine


@pytest.fixture
def start(ledger):
    """`start(name, budget="8M", ...)` gives a simulated engine. Short keywords are KVCACHED_*."""
    engines = []

    def start(name, *, driver=None, wait=True, env=(), **keywords):
        setup_keys = {"shape", "step_time", "options", "checked", "prepare", "devices"}
        setup = {key: keywords.pop(key) for key in setup_keys & keywords.keys()}
        variables = {
            "ENABLE_KVCACHED": "true",
            "KVCACHED_DIR": str(ledger),
            "KVCACHED_IPC_NAME": name,
            **{f"KVCACHED_{key.upper()}": str(value) for key, value in keywords.items()},
            **(driver.env if driver else {}),
            **dict(env),
        }
        engines.append(engine := SimulatedEngine(variables, **setup))
        return engine.ready() if wait else engine

    yield start
    for engine in engines:
        engine.close()
