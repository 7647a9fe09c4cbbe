"""A whole conversion in its output folder: the teacher's conversations, the start, and then training."""

import dataclasses
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from hysparse import _native
from hysparse.checkpoint import read_settings
from hysparse.conversion.conversations import AT_ONCE, can_chat, common_words, converse, find_frame
from hysparse.conversion.curve import Curve
from hysparse.conversion.distiller import Distiller
from hysparse.conversion.layout import Layout, choose_layout
from hysparse.conversion.material import Frame, Material, Row
from hysparse.conversion.prompts import Prompts
from hysparse.conversion.settings import FREE_TO_CHANGE, Conversion
from hysparse.conversion.start import fit_start
from hysparse.conversion.student import Student
from hysparse.conversion.teacher import FAMILIES, Teacher
from hysparse.conversion.texts import held_out_documents, joined_text, training_documents
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.options import EngineOptions
from hysparse.text.tokenizer import Tokenizer
from hysparse.training import processes
from hysparse.training.loading import find_checkpoint, load_weights
from hysparse.training.run_folder import Entry, RunFolder

UNDISTILLED = "undistilled"
_SHORTEST_CONTEXT = 128 * 1024  # no position limits a student, so it takes at least this
_FIRST_TOKENS = 64
_CURVE_HAYSTACKS = 7  # rows of unrelated text, after which the curve is measured again
_PARTS = "data", "held_out"


class Watcher(Protocol):
    def advance(self, task: str, done: int, total: int) -> None: ...

    def log(self, entry: Entry) -> None: ...


def fitted_to_teacher(settings: Conversion) -> Conversion:
    """Names the teacher for good, by its whole path or its commit, and cuts rows to its context."""
    source = find_checkpoint(settings.teacher, settings.revision)
    family = read_settings(source / "config.json").get("model_type")
    if family not in FAMILIES:
        raise Error(f"{source} is of type {family}, and convert takes {', '.join(FAMILIES)}", "checkpoint")
    settings = dataclasses.replace(settings, length=min(settings.length, _context_of(source)))
    if source.parent.name == "snapshots" and not Path(settings.teacher).expanduser().exists():
        return dataclasses.replace(settings, revision=source.name)
    return dataclasses.replace(settings, teacher=str(source.resolve()))


def convert(settings: Conversion, watcher: Watcher) -> list[Entry]:
    """Starts the run or takes it up again, and gives its log. The settings are `fitted_to_teacher`."""
    fixed = {key: value for key, value in dataclasses.asdict(settings).items() if key not in FREE_TO_CHANGE}
    folder = RunFolder(settings.output, "conversion", fixed)
    return _Run(settings, folder, watcher).finish() if folder.finished_log is None else folder.finished_log


def _context_of(teacher: Path) -> int:
    return _native.estimate_cost(EngineOptions().to_native(teacher), 1).max_context


class _Run:
    def __init__(self, settings: Conversion, folder: RunFolder, watcher: Watcher) -> None:
        self._settings, self._folder, self._watcher = settings, folder, watcher
        self._source = source = find_checkpoint(settings.teacher, settings.revision)
        self._device, self._tokenizer = processes.join(settings.device), Tokenizer(source)
        self._documents = {"data": training_documents(settings), "held_out": held_out_documents(settings)}
        folder.begin()
        written = self._shared("frame", self._write_conversations)
        self._data, self._held_out = (self._material(part, written) for part in _PARTS)
        dtype = torch.bfloat16 if self._device.type == "cuda" else torch.float32
        self._teacher = Teacher(load_weights(source, dtype).to(self._device))

    def finish(self) -> list[Entry]:
        state = self._shared("layout", self._start)
        if state["checksum"] != self._data.checksum:
            raise Error("the data has changed since the run began: put it back, or choose another output")
        student = Student(self._teacher, Layout(**state["layout"]))
        student.load_state_dict(state["student"])
        log = self._train(student, state)
        if processes.rank() == 0:
            self._save(student, self._folder.path)
        processes.meet()  # another process may still be reading the state
        self._folder.finish(log)
        return log

    def _train(self, student: Student, state: dict[str, Any]) -> list[Entry]:
        settings = self._settings
        distiller, log = Distiller(student, self._data, settings), state.get("log", [])
        curve = None
        if settings.curve_rows and processes.rank() == 0:
            rng = self._rng("curve")
            rows = self._held_out.rows(rng, 0, settings.curve_rows, settings.length)
            curve = Curve(self._teacher, rows, self._data.haystacks(rng, _CURVE_HAYSTACKS, settings.length))

        def note(entry: Entry, measured: bool) -> None:
            quality = {"student": curve.of_student(student)} if curve and measured else {}
            log.append({"step": distiller.steps_done, "tokens": distiller.tokens, **entry, **quality})
            if processes.rank() == 0:
                self._watcher.log(log[-1])

        if log:
            distiller.restore(state)
        else:
            note(
                {"teacher": curve.of_teacher(), "attention_errors": curve.attention_errors(student)} if curve else {},
                True,
            )
        recent, since, tokens = list[float](), time.perf_counter(), distiller.tokens
        while not distiller.finished:
            recent.append(distiller.step())
            if not math.isfinite(recent[-1]):
                raise Error(f"the loss is no longer finite at step {distiller.steps_done}: try lower learning rates")
            saving = distiller.finished or distiller.steps_done % settings.save_every == 0
            if saving or distiller.steps_done % settings.log_every == 0:
                rate = round((distiller.tokens - tokens) / (time.perf_counter() - since))
                note({"loss": sum(recent) / len(recent), "tokens_per_second": rate}, saving)
                if saving:
                    self._folder.save_state(state | distiller.state() | {"student": student.state_dict(), "log": log})
                recent, since, tokens = [], time.perf_counter(), distiller.tokens
        return log

    def _shared(self, key: str, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The saved state, to which the first process adds what `make` gives unless `key` is there."""
        if processes.rank() == 0 and key not in (state := self._folder.load_state()):
            self._folder.save_state(state | make())
        processes.meet()
        return self._folder.load_state()

    def _write_conversations(self) -> dict[str, Any]:
        settings, written = self._settings, {part: list[Any]() for part in _PARTS}
        if settings.conversations and can_chat(self._tokenizer):
            counts = settings.conversations, max(1, settings.conversations // 32)
            with Engine(self._source, device=self._device.type, max_batch=AT_ONCE) as teacher:
                for part, count, words in zip(_PARTS, counts, (common_words(self._tokenizer), []), strict=True):
                    text = joined_text(self._documents[part])
                    prompts = Prompts(self._rng(part), text, held_out=part == "held_out", words=words)
                    asked = (prompts.conversation() for _ in range(count))
                    for row in converse(teacher, asked, settings.length, settings.reply_tokens, settings.seed):
                        # As lists, they would take seconds at each save and load.
                        written[part].append(torch.tensor([row.ids, row.kinds], dtype=torch.int32))
                        self._watcher.advance("Writing conversations", sum(map(len, written.values())), sum(counts))
                    written[part].sort(key=lambda row: row[0].tolist())  # the order in which they end is chance
        return written | {"frame": list(find_frame(self._tokenizer))}

    def _material(self, part: str, written: dict[str, Any]) -> Material:
        conversations, frame = [Row(*each.tolist()) for each in written[part]], Frame(*written["frame"])
        return Material(self._tokenizer, self._documents[part], conversations, frame, self._device)

    def _start(self) -> dict[str, Any]:
        settings, rng = self._settings, self._rng("start")
        rows = self._data.rows(rng, 0, settings.start_rows, settings.length)
        torch.manual_seed(settings.seed)
        layout = choose_layout(self._teacher, settings.model, rows)
        student = Student(self._teacher, layout)
        for done, _ in enumerate(fit_start(student, rows.ids, self._data.first_tokens(rng, _FIRST_TOKENS)), 1):
            self._watcher.advance("Fitting the start", done, len(student.layers))
        self._save(student, self._folder.path / UNDISTILLED)
        return {"layout": dataclasses.asdict(layout), "student": student.state_dict(), "checksum": self._data.checksum}

    def _save(self, student: Student, folder: Path) -> None:
        context = max(_context_of(self._source), _SHORTEST_CONTEXT)
        student.save(folder, self._settings.teacher, self._settings.revision, context)

    def _rng(self, purpose: str) -> random.Random:
        return random.Random(f"{self._settings.seed} {purpose}")
