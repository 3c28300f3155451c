"""CSVPTPlus: deep CSVPT with a cosine head, a gate on the prompts, and low-rank updates."""

from .csvpt import CSVPT


class CSVPTPlus(CSVPT):
    defaults = {"head": "cosine", "gate": True, "lora_rank": 4}
    _first_defaults = {"averaging": True}
    baselines = ["CSVPT", "ZeroShot"]
