"""Checks that the model that is stored for a user's method is the model that is scored."""

import torch
from torch import Tensor

from ..errors import InputError
from .base import BUILT_IN, Method

# A head starts at zero and hides any difference, so the check needs a few steps first.
STEPS_TO_CHECK = (2, 20)
_IMAGES = 4
_TOLERANCE = 1e-3  # as a share of the largest logit


@torch.no_grad()
def check_stored_model(method: Method, x: Tensor) -> None:
    """Raise unless the model, rebuilt as `load` does it, gives the method's logits for `x`."""
    kind, x, was_training = type(method), x[:_IMAGES], method.training
    if kind in BUILT_IN.values():  # the tests check these
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.seed()  # a random tensor that is not stored must come out different
        expected = method.eval().predict(x)
        method.train(was_training)
        settings, state = method.settings.changed(compile=False), method.model.state_dict()
        model = kind(method.backbone, method.classes, settings).model.to(x.device).eval()
        is_same = _shapes(model.state_dict()) == _shapes(state)
        if is_same:
            model.load_state_dict(state)
            found = model.head(x if x.ndim == 2 else model.encode(x))
            limit = _TOLERANCE * expected.abs().max()
            is_same = found.shape == expected.shape and not (found - expected).abs().max() > limit
    if expected.shape != (len(x), len(method.classes)):
        raise InputError(
            f"{kind.__name__} gives logits of shape {list(expected.shape)} for {len(x)} images "
            f"and {len(method.classes)} classes: its head needs one output for each class"
        )
    if not is_same:
        raise InputError(
            f"the stored model of {kind.__name__} would not give the logits that are scored. Only "
            "the head and the prompts are stored: move every layer that predicts into make_head, "
            "keep its tensors as parameters or buffers, and do not override features or predict"
        )


def _shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items()}
