"""CSVPTPlus: deep CSVPT with a cosine head, a gate on the prompts, and low-rank updates."""

from collections.abc import Mapping
from typing import Any

from .csvpt import CSVPT


class CSVPTPlus(CSVPT):
    defaults = {"head": "cosine", "gate": True, "lora_rank": 4, "head_lr_scale": None}
    baselines = ["CSVPT", "ZeroShot"]

    @classmethod
    def earlier_defaults(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        is_of_first_release = "patience" not in hparams
        return {"averaging": True} if is_of_first_release else {}
