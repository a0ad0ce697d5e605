"""One GPU, which `compare` and the proofs of `fix` use as a reference."""

from dpdoctor.strategies.base import Strategy

STRATEGY = Strategy(
    "single",
    "one GPU",
    order=0,
    conversion_advice="It may rely on several replicas; --dp --ddp leaves this arm out.",
)
