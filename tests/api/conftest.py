import pytest

import kvcached
from kvcached.sharing import member


@pytest.fixture
def make(ledger, monkeypatch):
    """Makes tenants on the host, and closes them after the test."""
    # It guards against a ledger deleted moments before, and would take most of these tests' time.
    monkeypatch.setattr(member, "QUARANTINE", 0)
    tenants = []

    def make(name="a", device="cpu", **options):
        tenants.append(kvcached.Tenant(name, device, **options))
        return tenants[-1]

    yield make
    for tenant in tenants:
        tenant.close()
