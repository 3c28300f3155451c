"""Deep CSVPT with a cosine head, a gate, low-rank updates and weight averaging."""

from .prompt_tuning import CSVPT


class CSVPTPlus(CSVPT):
    defaults = {"head": "cosine", "gate": True, "averaging": True, "lora_rank": 4}
    baselines = ["CSVPT", "ZeroShot"]
