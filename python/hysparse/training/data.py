"""Batches. Each is a pure function of the recipe and the step, so a resumed run sees what an unbroken one would."""

import glob
import runpy
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hysparse.error import Error
from hysparse.text.documents import Document, read_documents
from hysparse.text.tokenizer import Tokenizer
from hysparse.training.model import IGNORED
from hysparse.training.recipe import Data, Recipe, Stage

Batch = dict[str, Any]  # the model's arguments
Ids = NDArray[np.int32]


def find_files(patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not matches:
            raise Error(f"no file matches {pattern}")
        yield from matches


def _examples(document: Document, tokenizer: Tokenizer) -> Iterator[Ids]:
    """[2, length]: ids, and labels, which in a conversation cover only the assistant's turns."""
    if not document.messages:
        ids = document.encode(tokenizer) + ([] if tokenizer.eos_id is None else [tokenizer.eos_id])
        yield np.array([ids, ids], np.int32)
        return
    replies = document.replies(tokenizer)
    if not replies:
        raise document.error("the conversation has no reply from the assistant to learn")
    for ids, turns in replies:
        example = np.array([ids, [IGNORED] * len(ids)], np.int32)
        for turn in turns:
            example[1, turn] = example[0, turn]
        yield example


def pack(documents: Iterable[Document], tokenizer: Tokenizer, length: int) -> Ids:
    """[rows, 2, length]. Texts run on from row to row; a conversation starts a new row rather than be cut."""
    parts, filled = [], 0
    padding = np.array([[0], [IGNORED]], np.int32)
    for document in documents:
        for example in _examples(document, tokenizer):
            room = -filled % length
            if document.messages and example.shape[1] > room:
                parts.append(padding.repeat(room, 1))
                filled += room
            parts.append(example)
            filled += example.shape[1]
    rows = np.concatenate([*parts, padding.repeat(-filled % length, 1)], 1).reshape(2, -1, length).swapaxes(0, 1)
    rows = rows[(rows[:, 1, 1:] != IGNORED).any(1)]
    if not len(rows):
        raise Error(f"the data leaves nothing to learn in rows of {length} tokens")
    return rows


def _load_generator(name: str) -> Callable[..., Batch]:
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise Error(f"the generator {name} must be FILE.py:FUNCTION, in a file that exists")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as for a script, so that it can import its neighbours
    generator = runpy.run_path(file).get(function)
    if not callable(generator):
        raise Error(f"{file} has no function {function}")
    return generator


class Batches(torch.utils.data.Dataset):
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self.recipe, self.tokenizer = recipe, tokenizer
        self.generators: dict[str, Callable[..., Batch]] = {}
        self.rows: dict[tuple[Any, ...], Ids] = {}
        for stage in recipe.stages:
            data = self._data(stage)
            if data.generator and data.generator not in self.generators:
                self.generators[data.generator] = _load_generator(data.generator)
            if data.files and (stage.length, *data.files) not in self.rows:
                documents = read_documents(find_files(data.files), recipe.encoding or None)
                self.rows[(stage.length, *data.files)] = pack(documents, tokenizer, stage.length)

    def checksums(self) -> list[int]:
        return [zlib.crc32(rows.tobytes()) for rows in self.rows.values()]

    def _data(self, stage: Stage) -> Data:
        data = stage.data or self.recipe.data
        assert data is not None
        return data

    def __getitem__(self, step: int) -> Batch:
        (stage, place), seed = self.recipe.stage_at(step), self.recipe.seed
        data = self._data(stage)
        if data.generator:
            settings = np.random.default_rng([seed, step]), stage.batch, stage.length, step / self.recipe.steps
            return self.generators[data.generator](self.tokenizer, *settings, **data.options)
        rows = self.rows[(stage.length, *data.files)]
        epochs, places = np.divmod(place * stage.batch + np.arange(stage.batch), len(rows))
        orders = {
            epoch: np.random.default_rng([seed, step - place, epoch]).permutation(len(rows)) for epoch in {*epochs}
        }
        chosen = rows[[orders[epoch][index] for epoch, index in zip(epochs, places, strict=True)]].astype(np.int64)
        return {"input_ids": chosen[:, 0], "labels": chosen[:, 1]}

    def starting_at(self, step: int) -> Iterator[Batch]:
        workers = self.recipe.workers
        loader = torch.utils.data.DataLoader(
            self,
            batch_size=None,
            sampler=range(step, self.recipe.steps),
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,  # a generator's function cannot be pickled
        )
        return iter(loader)
