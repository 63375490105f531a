"""Stands in for the copy engine behind KV offloading. It is slow, and faults on unbacked memory."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult

POLLS = 12
"""How often a transfer is asked after before it ends, unless something waits for it."""


class SlowCopyEngine(OffloadingWorker):
    def __init__(self, driver):
        self._driver = driver
        self._running, self._ended = {}, []
        self.waited_for = 0

    def submit_store(self, job_id, device_ptrs, dst_spec):
        self._running[job_id] = [POLLS, device_ptrs]
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        return self.submit_store(job_id, device_ptrs, src_spec)

    def get_finished(self):
        for job_id, transfer in list(self._running.items()):
            transfer[0] -= 1
            if not transfer[0]:
                self._end(job_id)
        ended, self._ended = self._ended, []
        return ended

    def wait(self, job_ids):
        for job_id in job_ids & self._running.keys():
            self.waited_for += 1
            self._end(job_id)

    make_compute_wait = wait

    def _end(self, job_id):
        _, pointers = self._running.pop(job_id)
        for address, size in zip(pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True):
            assert self._driver.is_accessible(address, size), "a transfer names unbacked memory"
        self._ended.append(TransferResult(job_id, True))
