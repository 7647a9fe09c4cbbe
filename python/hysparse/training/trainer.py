"""One process's share of a training run, a step at a time."""

import copy
import fnmatch
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hysparse.checkpoint import SETTINGS_FILES
from hysparse.error import Error
from hysparse.text.tokenizer import Tokenizer
from hysparse.training import processes, skipping
from hysparse.training.compiling import compile_layer
from hysparse.training.data import Batch, Batches
from hysparse.training.feed_forward import Router
from hysparse.training.loading import find_checkpoint, load_student, load_weights, make_config
from hysparse.training.model import IGNORED, HySparseForCausalLM, targets_of
from hysparse.training.optimizer import Optimizers
from hysparse.training.recipe import Recipe, Stage
from hysparse.training.replay import Replay


class Trainer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.steps_done = recipe, 0
        self.device = processes.join(recipe.device)
        for stage in recipe.stages:
            if stage.batch % (stage.accumulate * processes.count()):
                raise Error(
                    f"a batch of {stage.batch} does not split into {stage.accumulate * processes.count()} parts"
                )
        if recipe.cuda_graph and processes.count() > 1:
            raise Error("cuda_graph works with one process only")
        self.tokenizer = Tokenizer(find_checkpoint(recipe.tokenizer or recipe.start or recipe.teacher))
        self._batches = Batches(recipe, self.tokenizer)
        self._upcoming: Iterator[Batch] | None = None
        self.model = self._make_model()
        self._teacher = self._load_teacher() if recipe.teacher else None
        self._step_number, self._progress = torch.zeros(2, device=self.device)
        self._masks = skipping.add_masks(self.model.model.layers, recipe.skipping, self._progress)
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(any(fnmatch.fnmatchcase(name, pattern) for pattern in recipe.train_only or ["*"]))
        processes.shard(self.model.to(self.device).train(), self.device)
        self._optimizers = Optimizers(self.model, recipe.optimizer, self.device)
        if not self._optimizers.weights:
            raise Error("train_only matches none of the model's tensors")
        self._routers = [
            each for each in self.model.modules() if isinstance(each, Router) and each.weight.requires_grad
        ]
        self._stage: Stage | None = None
        self._run = self._update

    def _make_model(self) -> HySparseForCausalLM:
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        if recipe.start:
            model = load_student(find_checkpoint(recipe.start), recipe.model)
        else:
            defaults = {"vocab_size": self.tokenizer.size, "eos_token_id": self.tokenizer.eos_id}
            model = HySparseForCausalLM(make_config(defaults, recipe.model))
        if model.config.vocab_size < self.tokenizer.size:
            raise Error(f"vocab_size is {model.config.vocab_size}, but the tokenizer has {self.tokenizer.size} tokens")
        for layer in model.model.layers if recipe.compile and self.device.type == "cuda" else []:
            compile_layer(layer)
        for layer in model.model.layers if recipe.recompute else []:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        return model

    def _load_teacher(self) -> torch.nn.Module:
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        teacher = load_weights(find_checkpoint(self.recipe.teacher), dtype)
        if teacher.config.vocab_size != self.model.config.vocab_size:
            raise Error("the teacher's vocab_size differs from the student's")
        return teacher.to(self.device).requires_grad_(False)

    def step(self) -> Tensor:
        """Gives this process's loss, and that of the multi-token-prediction layer, without waiting for the device."""
        stage, _ = self.recipe.stage_at(self.steps_done)
        self._upcoming = self._upcoming or self._batches.starting_at(self.steps_done)
        batch = {name: self._to_device(value) for name, value in next(self._upcoming).items()}
        if stage is not self._stage:
            self._stage = stage
            self._run = Replay(self._update) if self.recipe.cuda_graph and self.device.type == "cuda" else self._update
            self.model.config.global_rope_theta = stage.global_rope_theta or self.model.config.global_rope_theta
        self._optimizers.set_rates(self.steps_done, self.recipe.steps)
        self._progress.fill_(self.steps_done / self.recipe.steps)
        self.steps_done += 1
        self._step_number.fill_(self.steps_done)
        return self._run(batch)

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.float() if value.is_floating_point() else value.long()
        return value.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else value

    def _update(self, batch: Batch) -> Tensor:
        assert self._stage is not None
        accumulate, labels = self._stage.accumulate, batch["labels"]
        parts = accumulate * processes.count()
        targets = targets_of(labels, batch.get("logits_to_keep") or labels.shape[1])
        count = (targets != IGNORED).sum().clamp(min=1) / processes.count()  # FSDP averages the processes' gradients
        totals = torch.zeros(2, device=self.device)
        for index in range(processes.rank(), parts, processes.count()):
            part = {
                name: each.chunk(parts)[index] if isinstance(each, Tensor) else each for name, each in batch.items()
            }
            with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda", cache_enabled=False):
                output = self.model(**part, num_items_in_batch=count)
                loss = output.loss if self._teacher is None else self._divergence(output.logits, part) / count
            totals[0] += output.loss.detach()
            if output.mtp_loss is not None:
                totals[1] += output.mtp_loss.detach()
                loss = loss + self.recipe.mtp_weight * output.mtp_loss
            if self._masks:
                loss = loss + skipping.take_penalty(self._masks) / accumulate
            loss.backward()
        if self.recipe.skipping.sparse_gradients:
            skipping.sparsify_gradients(self._optimizers.weights.values(), self._step_number)
        self._optimizers.step()
        for router in self._routers:
            router.balance(self.recipe.optimizer.balance_rate)
        return totals

    def _divergence(self, logits: Tensor, batch: Batch) -> Tensor:
        assert self._teacher is not None
        taught = self._teacher(batch["input_ids"], logits_to_keep=logits.shape[1], use_cache=False).logits
        student, teacher = (each.log_softmax(-1, dtype=torch.float32) for each in (logits, taught))
        by_row = functional.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
        return (by_row * (targets_of(batch["labels"], logits.shape[1]) != IGNORED)).sum()

    def _tensors(self) -> dict[str, Tensor]:
        return {name: processes.whole(tensor).cpu() for name, tensor in self.model.state_dict().items()}

    def state(self) -> dict[str, Any]:
        """Every process must ask together."""
        progress = {"steps_done": self.steps_done, "global_rope_theta": self.model.config.global_rope_theta}
        return progress | {
            "data": self._batches.checksums(),
            "model": self._tensors(),
            "optimizers": self._optimizers.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["data"] != self._batches.checksums():
            raise Error("the data has changed since the run began: put it back, or choose another output")
        own = self.model.state_dict()
        self.model.load_state_dict({name: processes.placed(saved, own[name]) for name, saved in state["model"].items()})
        self._optimizers.restore(state["optimizers"])
        self.model.config.global_rope_theta = state["global_rope_theta"]
        self.steps_done, self._upcoming, self._stage = state["steps_done"], None, None

    def save(self, folder: Path) -> None:
        """Writes the engine's checkpoint. Every process must call it."""
        tensors, config = self._tensors(), copy.deepcopy(self.model.config)
        if processes.rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            skipping.export(tensors, config, self.recipe.skipping, folder)
            dtype = getattr(torch, self.recipe.save_dtype)
            model = HySparseForCausalLM.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
            model.save_pretrained(folder)
            copy_tokenizer(self.tokenizer.model, folder)


def copy_tokenizer(source: Path, target: Path) -> None:
    for name in SETTINGS_FILES:
        if name not in ("config.json", "generation_config.json") and (source / name).is_file():
            shutil.copyfile(source / name, target / name)
