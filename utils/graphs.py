"""A wrapper that replays a function as a CUDA graph. It changes the speed, never the result."""

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")  # a tensor, or a named tuple of tensors
WARM_UP_CALLS = 3


def graphed(function: Callable[[T], Tensor], device: torch.device, enabled: bool) -> Callable[[T], Tensor]:
    """On a GPU, the function's Python runs only in its first four calls. Later calls repeat the last one's kernels."""
    return Graph(function) if enabled and device.type == "cuda" else function


class Graph(Generic[T]):
    def __init__(self, function: Callable[[T], Tensor]) -> None:
        self.function = function
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()
        self.calls = 0

    def __call__(self, argument: T) -> Tensor:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:  # real calls, so that every call counts once
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                output = self.function(argument)
            torch.cuda.synchronize()
            return output
        if self.calls == WARM_UP_CALLS + 1:
            self.argument = copy.deepcopy(argument)
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = self.function(self.argument)
        for captured, tensor in zip(tensors(self.argument), tensors(argument), strict=True):
            captured.copy_(tensor)
        self.graph.replay()
        return self.output


def tensors(argument: Any) -> tuple[Tensor, ...]:
    return argument if isinstance(argument, tuple) else (argument,)
