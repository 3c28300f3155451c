"""The federated algorithms, by the names that users type."""

from ...config import unknown
from ...errors import InputError
from ...patching import VARIANTS
from ..task import Steps
from . import diprompt, fedclip, promptfl, visual, zero_shot

FEDERATED: dict[str, Steps] = {
    "DiPrompT": diprompt.STEPS,
    "PromptFL": promptfl.STEPS,
    "FedCLIP": fedclip.STEPS,
    "ZeroShot": zero_shot.STEPS,
    **dict.fromkeys([*VARIANTS, "CSVPTPlus"], visual.STEPS),
}


def find_steps(name: str) -> Steps:
    if name not in FEDERATED:
        raise InputError(unknown("federated algorithm", name, FEDERATED))
    return FEDERATED[name]
