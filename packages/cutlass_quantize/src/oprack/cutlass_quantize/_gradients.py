"""No op of this wheel has a gradient; the layers of `linear` have."""

from ._runtime import no_gradient

ADVICE = "detach its inputs, call it under torch.no_grad(), or use Fp8Linear or Int4Linear"


def not_differentiable(*names: str) -> None:
    for name in names:
        no_gradient(name, ADVICE)
