"""vLLM's real engine loop, scheduler and block tables, with a stand-in for the forward pass.

Each engine is a process, forked from one that has imported vLLM, so it starts in about a second.
"""

from .client import Result, SimulatedEngine
from .model import WIDE, Shape, StepTime, expected_tokens

__all__ = ["WIDE", "Result", "Shape", "SimulatedEngine", "StepTime", "expected_tokens"]
