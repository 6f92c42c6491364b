"""Names that the CUDA kernels still import."""

from quickwood.objectives.log_loss import Softmax
from quickwood.objectives.registry import (
    derivatives as derivatives,
    formula_number,
    loss_value as loss_value,
)

SOFTMAX = formula_number(Softmax())
