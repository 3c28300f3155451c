"""Improves the model while the time lasts: names first, then more images, and then prompts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..data.copies import sketches_of
from ..data.splits import Indices
from ..display import duration
from ..errors import InputError, RunError, describe, is_out_of_memory
from ..features.embedding import Embedder, blank_features, logits_of
from ..features.heads import DEFAULT_STRENGTH, fit_text, top1_temperature
from ..features.sets import FeatureSet
from ..features.statistics import Statistics, tally
from ..hardware import default_device, seeded
from ..methods.base import Method
from ..methods.csvpt_plus import CSVPTPlus
from ..methods.registry import find_method
from ..methods.zero_shot import ZeroShot
from ..model.class_text import text_head
from ..model.classifier import Classifier
from ..model.heads import Head
from ..runs.folder import RunFolder
from ..runs.scores import from_logits
from . import prompts
from .backbone_choice import Choice
from .heads import AVERAGE, LDA, LOGISTIC, NAMES, Scored, clear_gain, fit_heads, folds_of, joined
from .options import AutoOptions
from .sample import Sample, clusters_of

WORK = ".auto"  # holds the prompts' checkpoints until the run is done
PROMPTS = "CSVPTPlus"
_TEXT_SECONDS = 20  # where all the templates would take longer, only the first is used
_TEST_SHARE = 0.2  # of the minutes, at the most
_PLENTY_A_CLASS = 50  # from here on, images give way to prompts once twice as many gain no point
_GOOD_ENOUGH = 0.97  # a balanced accuracy that prompts can't clearly beat
_STEP_COST = 2.5  # of training on an image, in units of one pass


@dataclass
class Search:
    """The fields after `tests` describe the best model so far."""

    options: AutoOptions
    choice: Choice
    classes: list[str]
    sample: Sample
    tests: Sample
    recipe: str = NAMES
    model: Classifier = field(init=False)
    statistics: Statistics | None = None
    temperature: float = 1.0
    left_out: list[Scored] = field(default_factory=list)  # before the temperature
    tried: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.backbone, self.seconds = self.choice.backbone, self.choice.seconds
        self.embedder = Embedder(self.backbone, self.options.settings(ZeroShot))
        nothing = np.zeros(0, np.int64)
        self.features = FeatureSet(torch.zeros(0, self.backbone.n_features), nothing, nothing)
        self.folds, self.fitting_seconds = folds_of(self.features, 0), 0.0
        self._chosen: dict[str, Any] = {"batch_size": 8 if default_device().type == "cpu" else 32}
        if self.backbone.is_vit:
            CSVPTPlus.check(
                self.backbone, self.classes, self._settings(PROMPTS, head_start="means")
            )
        self._is_complete = len(set(self.sample.files.labels)) == len(self.classes)
        self._names = self._read_names()

    def improvements(self) -> Iterator[None]:
        """Yield each time that there is a new best model."""
        if self._names is not None:
            self._keep(NAMES, self._names, [], [])
            yield
        size, accuracy = len(self.classes), 0.0
        while len(self.features) < len(self.sample) and self._add_images(size):
            self._fit_heads()
            yield
            before, accuracy = accuracy, self.tried[self.recipe]["balanced_accuracy"] or 0
            has_plenty = len(self.features) >= _PLENTY_A_CLASS * len(self.classes)
            if has_plenty and accuracy < before + 0.01 and not self._obstacle_to_prompts():
                break
            size = max(2 * len(self.features), 32)
        self._note(PROMPTS, skipped=(obstacle := self._obstacle_to_prompts()))
        try:
            if not obstacle and self._try_prompts():
                yield
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, RunError) or is_out_of_memory(error)):
                raise
            self._note(PROMPTS, skipped=f"it failed: {describe(error)}")

    @property
    def _spare(self) -> float:
        """The seconds that are left, without those for the test images and the last files."""
        testing = min(len(self.tests) * self.seconds, _TEST_SHARE * 60 * self.options.minutes)
        return self.options.seconds_left - testing - self.fitting_seconds - 2

    def _settings(self, recipe: str, **chosen: Any) -> Any:
        kind = find_method(recipe.split()[0])
        return self.backbone.resolve(self.options.settings(kind, **self._chosen, **chosen))

    def _accuracy(self, folds: list[Scored]) -> float:
        images, logits = joined(folds)
        return from_logits(logits, self.sample.files.labels[images]).balanced_accuracy()

    def _note(self, recipe: str, folds: list[Scored] | None = None, **facts: Any) -> None:
        entry = {"name": recipe, "steps": 0, "seconds": 0.0, "skipped": None} | facts
        self.tried[recipe] = entry | {"balanced_accuracy": self._accuracy(folds) if folds else None}

    def _read_names(self) -> Head | None:
        templates = self._settings(NAMES).templates
        if len(self.classes) * len(templates) * self.seconds / 3 > _TEXT_SECONDS:
            self._chosen["templates"] = templates[:1]
        try:
            ZeroShot.check(self.backbone, self.classes, settings := self._settings(NAMES))
        except InputError as error:
            if not self._is_complete or self.options.given.keys() & {"class_words", "templates"}:
                raise
            self._note(NAMES, skipped=str(error).partition(": ")[0])
            return None
        self._note(NAMES)
        return fit_text(*text_head(self.backbone, self.classes, settings))

    def _add_images(self, size: int) -> bool:
        """Embed the sample up to `size` images. The first call ignores the clock."""
        began, computed, held = time.monotonic(), self.embedder.computed, len(self.features)
        seconds = self._spare - 2 * self.fitting_seconds if held else np.inf
        if seconds < self.embedder.batch_size * self.seconds:
            return False
        new = self.read(self.sample, self.embedder, held, size, seconds)
        self.features = self.features + new if held else new
        if (computed := self.embedder.computed - computed) >= 32:
            self.seconds = (time.monotonic() - began) / computed
        return True

    def read(
        self, sample: Sample, embedder: Embedder, start: int, end: int, seconds: float
    ) -> FeatureSet:
        """Check and embed as many of the images from `start` to `end` as the seconds allow."""
        began, settings = time.monotonic(), self.options.settings(Method)
        share = np.clip(self.choice.reading / self.seconds, 0.5, 0.9)
        wanted = int(min(end, start + 1 + seconds / self.seconds))
        while sample.checked <= start < len(sample) or sample.checked < min(wanted, len(sample)):
            sample.check(wanted, settings, self.backbone.image_size, began + share * seconds)
            if time.monotonic() >= began + share * seconds:
                wanted = start + 1
        images = np.arange(start, min(end, sample.checked))
        return embedder.embed([sample.files], images, began + seconds)

    def _fit(self, features: FeatureSet) -> dict[str, Head]:
        strength = self.options.given.get("probe_strength") or DEFAULT_STRENGTH
        return fit_heads(features, len(self.classes), self._names, strength, self._is_complete)

    def _fit_heads(self) -> None:
        """Keep the default head, unless another is clearly better on the folds."""
        began, count = time.monotonic(), len(self.features)
        groups = clusters_of((self.sample, count))
        features = replace(self.features, domains=self.sample.domain_ids[:count], groups=groups)
        self.features, self.folds = features, folds_of(features, self.options.seed)
        heads = self._fit(features)
        fitted = [(fold.scored, self._fit(features[fold.trained])) for fold in self.folds]
        scores = {
            name: [Scored(i, own.get(name, own[AVERAGE])(features.x[i])) for i, own in fitted]
            for name in heads
        }
        gains = {name: clear_gain(features, scores[name], scores[AVERAGE], 2) for name in heads}
        best = max(gains, key=gains.__getitem__)
        held_out = scores[best]
        if features.domains.min() < features.domains.max():  # those folds were of whole domains
            folds = folds_of(replace(features, domains=0 * features.domains), self.options.seed)
            fitted = [
                (f.scored, self._fit(features[f.trained])) for f in folds[: 1 + 1000 // count]
            ]
            held_out = [Scored(i, own.get(best, own[AVERAGE])(features.x[i])) for i, own in fitted]
        self._keep(best, heads[best], scores[best], held_out)
        self.fitting_seconds = time.monotonic() - began
        for name in (AVERAGE, LDA, LOGISTIC):
            self._note(name, skipped="it can't be fitted to these images")
        for name in heads:
            self._note(name, scores[name], steps=1, seconds=self.fitting_seconds / len(heads))

    def _keep(
        self,
        recipe: str,
        head: Head,
        left_out: list[Scored],
        held_out: list[Scored],
        prompted: tuple[Classifier, FeatureSet] | None = None,
    ) -> None:
        """Calibrate the head on `left_out`, and make it the best model.

        `held_out` gives the accuracy that `check` reports at a site like the training domains.
        """
        frozen = Classifier(self.backbone, self.classes, self._settings(recipe), head)
        model, features = prompted or (frozen, self.features)
        if len(features):
            sketches = sketches_of(self.sample.thumbnails(len(self.features)))
            blanks, right = blank_features(model), None
            found = Statistics.of(features, sketches[: len(features)], len(self.classes), blanks)
            if held_out:
                images, logits = joined(held_out)
                own = self.features[images]
                right = tally(own.y.numpy(), own.domains, (logits.argmax(1) == own.y).numpy())
            self.statistics = replace(
                found, held_out=right, seen=(sketches, self.features.y.numpy())
            )
        self.recipe, self.left_out, self.temperature = recipe, left_out, 1.0
        if left_out:
            images, logits = joined(left_out)
            self.temperature = top1_temperature(logits, self.features.y[images])
        head = head.with_temperature(float(head.temperature) * self.temperature)
        self.model = model.with_head(head, self.classes)

    def _obstacle_to_prompts(self) -> str | None:
        if not self.backbone.is_vit:
            return "the backbone is not a ViT that takes prompts"
        if not (self.folds and self._is_complete):
            return "there are too few images"
        if self.tried[self.recipe]["balanced_accuracy"] >= _GOOD_ENOUGH:
            return "the frozen features leave little to gain"
        if (needed := 2.5 * prompts.FEWEST_STEPS * self._step_seconds) > self._spare:
            return f"it needs {duration(needed - self._spare)} more"
        return None

    @property
    def _step_seconds(self) -> float:
        return _STEP_COST * self._settings(PROMPTS).batch_size * self.seconds

    def _try_prompts(self) -> bool:
        """Train on as many folds as the time allows, and after a clear gain on all the images."""
        began, features, frozen = time.monotonic(), self.features, self.left_out
        batch_size = self._settings(PROMPTS).batch_size
        full = prompts.most_steps(len(features), batch_size) * self._step_seconds
        # A fold of about a quarter has enough images both to train and to score.
        order = np.argsort([abs(len(fold.images) - len(features) / 4) for fold in frozen])
        order = order[: max(int(self._spare / full) - 1, 1)]
        new: list[Scored] = []
        old: list[Scored] = []
        for i in order:
            seconds = self._spare / (len(order) - len(new) + 0.7)
            count = max(int(seconds / 5 / self.seconds), 32)
            old.append(Scored(scored := frozen[i].images[:count], frozen[i].logits[:count]))
            method, seconds = self._new_method(), seconds - len(scored) * self.seconds
            steps = self._train(method, f"fold {i}", self.folds[i].trained, seconds)
            own = Embedder(method.model).embed([self.sample.files], scored)
            new.append(Scored(scored, logits_of(method.model, own)))
            self._note(PROMPTS, new, steps=steps, seconds=time.monotonic() - began)
            if not clear_gain(features, new, old, 0):
                break
        self.notes.append(
            f"prompts were scored on {len(joined(new).images):,} images in {len(new)} of the "
            f"{len(frozen)} folds, where {self.recipe} scored {self._accuracy(old):.1%} balanced"
        )
        if not clear_gain(features, new, old, 1):
            return False
        count = min(max(int(self._spare / 4 / self.seconds), len(self.classes)), len(features))
        seconds = self._spare - count * self.seconds
        steps += self._train(method, f"all after {i}", np.arange(len(features)), seconds)
        own = Embedder(method.model).embed([self.sample.files], np.arange(count))
        self._note(PROMPTS, new, steps=steps, seconds=time.monotonic() - began)
        head = fit_text(method.model.head.weight.data.cpu(), float(method.model.head.scale))
        before = self.temperature
        self._keep(PROMPTS, head, new, new, (method.model, replace(features[:count], x=own.x)))
        if others := [frozen[i] for i in range(len(frozen)) if i not in order[: len(new)]]:
            self.notes.append("in the other folds, the estimates are those of the frozen features")
            self.left_out += [Scored(i, z * self.temperature / before) for i, z in others]
        return True

    def _new_method(self) -> Method:
        """Return a new method. Its head starts from the names if they are nearly the best head."""
        by_names, best = (self.tried[name]["balanced_accuracy"] for name in (NAMES, self.recipe))
        start = "text" if (by_names or 0) > best - 0.1 else "means"
        settings = self._settings(PROMPTS, head_start=start).with_steps(4 * prompts.FEWEST_STEPS)
        with seeded(self.options.seed, device := default_device()):
            return CSVPTPlus.for_new_run(self.backbone, self.classes, settings).to(device)

    def _train(self, method: Method, stage: str, images: Indices, seconds: float) -> int:
        run = RunFolder(self.options.out / WORK / f"{len(self.features)} images, {stage}")
        return prompts.train(method, self.sample.first(), images, seconds, run, self.options.seed)
