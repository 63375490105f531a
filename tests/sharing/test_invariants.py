"""The ledger's invariants, under random operations and under kills."""

import os
import shutil
import tempfile
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import kvcached
from kvcached.sharing import member
from kvcached.sizes import MiB
from tests.support import stress
from tests.support.remote import remote_process

BUDGET, BLOCK = 8 * MiB, 256 << 10
indices = st.integers(0, 2)


class Tenants(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        env = {"KVCACHED_DIR": self.folder, "KVCACHED_BUDGET": str(BUDGET)}
        self.patches = [
            mock.patch.dict(os.environ, env),
            mock.patch.object(member, "QUARANTINE", 0),
        ]
        for patch in self.patches:
            patch.start()
        self.tenants, self.marks = [], 0
        self.join(1)

    def pick(self, index):
        return self.tenants[index % len(self.tenants)]

    @precondition(lambda self: len(self.tenants) < 3)
    @rule(weight=st.sampled_from([1, 3]))
    def join(self, weight):
        tenant = kvcached.Tenant(device="cpu", weight=weight)
        self.tenants.append((tenant, tenant.block_pool(64, BLOCK), {}))

    @precondition(lambda self: len(self.tenants) > 1)
    @rule(index=indices)
    def leave(self, index):
        self.tenants.pop(index % len(self.tenants))[0].close()

    @rule(index=indices, count=st.integers(1, 14))
    def allocate(self, index, count):
        _, pool, live = self.pick(index)
        try:
            ids = pool.alloc(count, timeout=0)
        except kvcached.OutOfMemory:
            return
        for block in ids:
            assert block not in live
            self.marks += 1
            live[block] = self.words(pool)[block] = self.marks

    @rule(index=indices, keep=st.integers(0, 6))
    def free(self, index, keep):
        _, pool, live = self.pick(index)
        pool.free(gone := list(live)[keep:])
        for block in gone:
            del live[block]

    @rule(index=indices, limit=st.sampled_from([None, "2M", "5M"]))
    def set_limit(self, index, limit):
        tenant = self.pick(index)[0]
        assert len(kvcached.set_limit(tenant.name, limit, timeout=10)) == 1

    @invariant()
    def the_budget_holds(self):
        twice = [[tenant.used_bytes for tenant, _, _ in self.tenants] for _ in range(2)]
        assert min(map(sum, twice)) <= BUDGET

    @invariant()
    def live_blocks_keep_their_bytes(self):
        for _, pool, live in self.tenants:
            words = self.words(pool)
            assert all((words[block] == mark).all() for block, mark in live.items())

    def words(self, pool):
        return np.from_dlpack(pool.segment(0)).view(np.uint64).reshape(64, -1)[:, ::512]

    def teardown(self):
        for tenant, _, _ in self.tenants:
            tenant.close()
            assert tenant.used_bytes == 0
        assert kvcached.tenants() == []
        for patch in self.patches:
            patch.stop()
        shutil.rmtree(self.folder)


TestTenants = Tenants.TestCase
TestTenants.settings = settings(max_examples=12, stateful_step_count=25)


def test_processes_that_are_killed_and_stopped_never_overdraw_leak_or_corrupt(tmp_path):
    with remote_process() as call:
        outcome = call(stress.run, tmp_path, processes=4, operations=2000, kills=12)
    assert stress.BUDGET / 2 < outcome.peak_bytes <= stress.BUDGET
    assert (outcome.leaked_bytes, outcome.leaked_files, outcome.failures) == (0, 0, 0)
