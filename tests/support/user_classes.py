"""A scheduler and a worker as a user would write them, with no thought of kvcached."""

from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

if current_platform.is_cuda():
    from vllm.v1.worker.gpu_worker import Worker
else:
    from kvcached.cpu_platform.worker import TorchCpuWorker as Worker


class CountingScheduler(AsyncScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens = 0

    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        self.tokens += output.total_num_scheduled_tokens
        return output


class CountingWorker(Worker):
    def init_device(self):
        super().init_device()
        self.tokens = 0

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        self.tokens = 0
        return times

    def execute_model(self, scheduler_output, *args, **kwargs):
        self.tokens += scheduler_output.total_num_scheduled_tokens
        return super().execute_model(scheduler_output, *args, **kwargs)
