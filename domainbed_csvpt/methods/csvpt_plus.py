"""Deep CSVPT with a cosine head, a gate and low-rank updates."""

from .prompt_tuning import CSVPT


class CSVPTPlus(CSVPT):
    defaults = {"head": "cosine", "gate": True, "lora_rank": 4}
    _first_defaults = {"averaging": True}
    baselines = ["CSVPT", "ZeroShot"]
