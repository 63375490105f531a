import pytest

from kvcached.memory.device import host_device
from kvcached.settings import Settings
from kvcached.sharing.member import Member


@pytest.fixture
def join(ledger):
    """`join(budget="8M", ...)` gives a member of the host's ledger. Keywords are KVCACHED_*."""
    members = []

    def join(default_name="model", engine=None, **variables):
        environ = {f"KVCACHED_{key.upper()}": str(value) for key, value in variables.items()}
        settings = Settings.from_environment({"KVCACHED_DIR": str(ledger)} | environ)
        member = Member(host_device(), settings, default_name, engine or str(len(members)))
        members.append(member)
        member.start()
        return member

    yield join
    for member in members:
        member.close()
