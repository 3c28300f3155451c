"""Tries recipes from cheap to dear while the time lasts, on folds that leave domains out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ..display import duration
from ..errors import InputError
from ..methods.base import Method
from ..methods.csvpt_fast import CSVPTFast
from ..methods.csvpt_plus import CSVPTPlus
from ..methods.logistic_probe import LogisticProbe
from ..methods.zero_shot import ZeroShot
from ..model.class_text import coded_classes
from ..runs.scores import from_logits
from ..training.activations import activations_for
from ..training.timing import seconds_an_image, seconds_to_store
from .folds import Fold
from .sizing import Clock, seconds_to_decode
from .trials import Recipe, Workshop

_STRENGTHS = (1e-3, 1e-4, 1e-2, 1e-5)  # those at the ends are dropped if time is short
_FEWEST_STEPS, _MOST_STEPS, _MOST_EPOCHS = 50, 5000, 20
_CAUTION = 0.85  # the share of its time that a recipe plans to use
_GRACE = 0.03  # of all the time: how far it may run over before a recipe is given up
_TEXT_TOKENS, _TEXT_SLOWNESS = 64, 3  # a text tower runs in 32 bits


@dataclass
class Outcome:
    recipe: Recipe
    skipped: str | None = None
    logits: list[Tensor] = field(default_factory=list)  # of each fold's left-out images
    balanced_accuracy: float | None = None
    seconds: float = 0.0

    def described(self) -> dict[str, Any]:
        recipe = {"name": self.recipe.name, "steps": 0 if self.skipped else self.recipe.steps}
        scores = {"balanced_accuracy": self.balanced_accuracy, "seconds": self.seconds}
        return recipe | scores | {"skipped": self.skipped}


class _OutOfTime(Exception):
    pass


@dataclass
class Climb:
    """`decide(key, make)` gives what an earlier attempt decided, or else what `make` does."""

    shop: Workshop
    folds: Sequence[Fold]
    clock: Clock
    decide: Callable[[str, Callable[[], Any]], Any]
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def best(self) -> Outcome:
        """Of equals, the cheapest."""
        scored = [outcome for outcome in self.outcomes if not outcome.skipped]
        return max(scored, key=lambda outcome: outcome.balanced_accuracy or 0)

    def run(self) -> None:
        self._try(zero_shot := self._recipe(ZeroShot), lambda: self._text_obstacle(zero_shot))
        start = {"head_start": "means"} if self.outcomes[0].skipped else {}
        given = self.shop.request.given.get("probe_strength")
        for strength in [given] if given else _STRENGTHS:
            probe = self._recipe(LogisticProbe, probe_strength=strength)
            self._try(replace(probe, name=f"{probe.name} (strength {strength:g})"), self._haste)
        strength = max(self._probes, key=lambda o: o.balanced_accuracy or 0).recipe.settings
        fast = self._recipe(CSVPTFast, probe_strength=strength.probe_strength)
        plus = self._recipe(CSVPTPlus, **start)
        self._try(fast, lambda: self._steps(fast, plus))
        self._try(plus, lambda: self._steps(plus))

    @property
    def _probes(self) -> list[Outcome]:
        return [o for o in self.outcomes if o.recipe.kind is LogisticProbe and not o.skipped]

    def _recipe(self, kind: type[Method], **chosen: Any) -> Recipe:
        settings = self.shop.backbone.resolve(self.shop.request.settings(kind, **chosen))
        return Recipe(kind.__name__, kind, settings)

    def _try(self, recipe: Recipe, plan: Callable[[], int | str]) -> None:
        """`plan` gives the steps, or why there are none."""
        steps = self.decide(recipe.name, plan)
        if isinstance(steps, str):
            self.outcomes.append(Outcome(recipe, steps))
            return
        outcome = Outcome(recipe := replace(recipe, steps=steps), "ran out of time")
        with suppress(_OutOfTime):
            outcome = self._cross_validate(recipe)
        self.outcomes.append(outcome)

    def _cross_validate(self, recipe: Recipe) -> Outcome:
        outcome, began = Outcome(recipe), self.clock.used
        scores: list[float] = []
        total = recipe.steps * len(self.folds)

        def on_step(done: int) -> None:
            bar.update()
            if recipe.steps > 1:  # then the winner's own training is still to come
                is_last = len(scores) * recipe.steps + done == total
                own = (self.clock.used - began) / len(self.folds) if is_last else 0
                if self.clock.left + _GRACE * self.clock.seconds < max(own, self._reserve):
                    raise _OutOfTime

        with tqdm(desc=recipe.name, total=total, unit="step", delay=2, leave=False) as bar:
            for number, fold in enumerate(self.folds):
                logits = self.shop.trial(recipe, f"fold {number}", *fold, on_step)
                found = from_logits(logits, self.shop.pool.labels[fold.scored])
                outcome.logits.append(logits)
                scores.append(found.balanced_accuracy())
        outcome.balanced_accuracy = float(np.mean(scores))
        outcome.seconds = self.decide(f"{recipe.name} took", lambda: self.clock.used - began)
        return outcome

    @property
    def _reserve(self) -> float:
        """To train the best so far on all the images, and to write the results."""
        return 1.5 * self.best.seconds / len(self.folds) + 2

    def _text_obstacle(self, recipe: Recipe) -> int | str:
        shop, settings = self.shop, recipe.settings
        backbone, classes = shop.backbone, shop.data.classes
        if not backbone.has_text_tower:
            return "the backbone reads no text"
        if coded_classes(classes, settings):
            return "the class names are codes: set class_words"
        if backbone.is_vit:
            _, image = seconds_an_image(ZeroShot, backbone, classes, settings, None, shop.device, 2)
            tokens = len(classes) * len(settings.templates) * _TEXT_TOKENS
            seconds = _TEXT_SLOWNESS * image * tokens / backbone.vit.tokens
            if seconds > self.clock.left / 2:
                return f"its text takes {duration(seconds)}"
        try:
            ZeroShot.check(backbone, classes, settings)
        except InputError as error:
            if shop.request.given.keys() & {"class_words", "templates"}:
                raise
            return str(error)
        return 1

    def _haste(self) -> int | str:
        """One probe is always tried. A weaker penalty takes longer than the last."""
        if self._probes and 2 * self._probes[-1].seconds + self._reserve > self.clock.left:
            return "no time was left"
        return 1

    def _steps(self, recipe: Recipe, dearer: Recipe | None = None) -> int | str:
        """As many as the time allows, or half the time if that is enough for `dearer` too."""
        if not self.shop.backbone.is_vit:
            return "the backbone is no ViT that takes prompts"
        if (seconds := _CAUTION * (self.clock.left - self._reserve)) <= 0:
            return "no time was left"
        once, step = self._cost(recipe)
        if dearer:
            other_once, other_step = self._cost(dearer)
            least = max(once + _FEWEST_STEPS * step, other_once + _FEWEST_STEPS * other_step)
            seconds /= 2 if least <= seconds / 2 else 1
        if (steps := int((seconds - once) / step)) < _FEWEST_STEPS:
            return f"it needs {duration((once + _FEWEST_STEPS * step) / _CAUTION)}"
        enough = _MOST_EPOCHS * len(self.shop.sources) // recipe.settings.batch_size
        return min(steps, max(enough, 2 * _FEWEST_STEPS), _MOST_STEPS)

    def _cost(self, recipe: Recipe) -> tuple[float, float]:
        """The seconds that it takes once, and those for a step in each of its trainings."""
        shop, kind, settings = self.shop, recipe.kind, recipe.settings
        backbone, domains, trainings = shop.backbone, shop.data.domains, len(self.folds) + 1
        stored = activations_for(kind, backbone, settings, domains, shop.device)
        count = min(settings.batch_size, 8) if shop.device.type == "cpu" else settings.batch_size
        training, scoring = seconds_an_image(
            kind, backbone, shop.data.classes, settings, stored, shop.device, count
        )
        once = seconds_to_decode(domains) * (1 if stored else 3) + len(shop.pool.paths) * scoring
        once += seconds_to_store(stored, backbone.image_size, shop.device) if stored else 0
        once += self._probes[0].seconds if kind is CSVPTFast else 0
        return once, trainings * settings.batch_size * training
