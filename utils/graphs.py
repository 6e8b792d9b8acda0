"""Wrappers that make a function of tensors faster: CUDA graphs, and torch's compiler."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import InputError

WARM_UP_CALLS = 3


def compiled[T](function: Callable[..., T], device: torch.device, enabled: bool) -> Callable[..., T]:
    """Fuse small operations. It changes the rounding and the random numbers, and so the run."""
    if not enabled:
        return function
    try:
        torch.compile(torch.neg)(torch.zeros(1, device=device))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"--compile does not work on this machine: {cause}") from error
    return torch.compile(function, dynamic=False)


def graphed[T](function: Callable[..., T], device: torch.device, enabled: bool) -> Callable[..., T]:
    """On a GPU, the function's Python runs only in its first four calls. Later calls repeat the last one's kernels.

    Its arguments are tensors, or lists or named tuples of them. Each call overwrites what the last one returned.
    """
    return Graph(function) if enabled and device.type == "cuda" else function


def side_by_side[T](function: Callable[..., T], *columns: Sequence[Tensor]) -> list[T]:
    """As `map`, for calls that do not depend on each other. In a CUDA graph they become branches that run at once."""
    rows = list(zip(*columns, strict=True))
    if not (rows and rows[0][0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return [function(*row) for row in rows]
    trunk = torch.cuda.current_stream()
    branches = [torch.cuda.Stream() for _ in rows]
    results = []
    for branch, row in zip(branches, rows, strict=True):
        branch.wait_stream(trunk)
        with torch.cuda.stream(branch):
            results.append(function(*row))
    for branch in branches:
        trunk.wait_stream(branch)
    return results


class Graph[T]:
    def __init__(self, function: Callable[..., T]) -> None:
        self.function = function
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()
        self.calls = 0

    def __call__(self, *arguments: Any) -> T:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:  # real calls, so that every call counts once
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                output = self.function(*arguments)
            torch.cuda.synchronize()
            return output
        if self.calls == WARM_UP_CALLS + 1:
            captured = copy.deepcopy(arguments)
            self.inputs = list(tensors(captured))
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = self.function(*captured)
        if self.inputs:
            torch._foreach_copy_(self.inputs, list(tensors(arguments)))
        self.graph.replay()
        return self.output


def tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    else:
        for part in nested:
            yield from tensors(part)
