"""A training step as a CUDA graph, since a small model's kernels take less time than launching them."""

from collections.abc import Callable

import torch
from torch import Tensor

from hysparse.error import Error
from hysparse.training.data import Batch

_STEPS_BEFORE_RECORDING = 1  # the optimizers and the libraries allocate on first use
_MOST_SHAPES = 4  # each graph keeps its own activations


class Replay:
    """Records a graph for each shape of batch."""

    def __init__(self, step: Callable[[Batch], Tensor]) -> None:
        self._step, self._stream = step, torch.cuda.Stream()
        self._recordings: dict[str, _Recording] = {}

    def __call__(self, batch: Batch) -> Tensor:
        shapes = str({name: value.shape if isinstance(value, Tensor) else value for name, value in batch.items()})
        if shapes not in self._recordings:
            if len(self._recordings) == _MOST_SHAPES:
                raise Error(f"with cuda_graph, the batches of a stage may have at most {_MOST_SHAPES} shapes")
            self._recordings[shapes] = _Recording(self._step, self._stream)
        return self._recordings[shapes](batch)


class _Recording:
    def __init__(self, step: Callable[[Batch], Tensor], stream: torch.cuda.Stream) -> None:
        self._step, self._calls = step, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), stream

    def __call__(self, batch: Batch) -> Tensor:
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_RECORDING:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                losses = self._step(batch)
            self._stream.synchronize()
            return losses
        if self._calls == _STEPS_BEFORE_RECORDING + 1:
            self._batch = batch
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._losses = self._step(batch)
        for name, value in batch.items():
            if isinstance(value, Tensor):
                self._batch[name].copy_(value)
        self._graph.replay()
        return self._losses.clone()
