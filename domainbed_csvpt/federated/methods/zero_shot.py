"""The baseline that learns and sends nothing."""

from collections.abc import Iterable

from torch.nn import functional as F

from ...data.feeds import Batch
from ...words import text_head
from ..task import Local, Steps, Task, Tensors
from .promptfl import cosine_head


def client_step(
    task: Task, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    classes, scale = text_head(task.backbone, task.classes, task.settings)
    rows = scale * classes.to(task.device)
    return Local({}, [F.cross_entropy(F.normalize(x, dim=1) @ rows.T, y) for x, y in batches], {})


def stored(task: Task, state: Tensors) -> Tensors:
    return cosine_head(*text_head(task.backbone, task.classes, task.settings))


STEPS = Steps(lambda task: {}, client_step, stored)
