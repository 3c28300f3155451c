"""A loss that uses domains: CSVPT, with more weight on the source domains that it fits worst.

export CSVPT_METHODS=examples/group_dro.py
csvpt fit DATA --out run --algorithm RobustCSVPT --set dro_step=0.05
"""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from domainbed_csvpt import Method

CSVPT = Method.named("CSVPT")


class RobustCSVPT(CSVPT):
    """Weights the domains as in group DRO (Sagawa et al., 2020)."""

    class Settings(CSVPT.Settings):
        dro_step: float = Field(default=0.01, ge=0)

    def __init__(self, backbone, classes, settings) -> None:
        super().__init__(backbone, classes, settings)
        self.register_buffer("log_weights", torch.zeros(self.n_domains))

    def losses(self, x: Tensor, y: Tensor, domains: Tensor) -> dict[str, Tensor]:
        by_image = F.cross_entropy(self.predict(x), y, reduction="none")
        members = F.one_hot(domains, self.n_domains).float()  # [images, domains]
        by_domain = by_image @ members / members.sum(0)
        self.log_weights += self.settings.dro_step * by_domain.detach()
        return {"loss": by_domain @ self.log_weights.softmax(0), "worst": by_domain.max()}
