"""The path of least ∫|a|² between two states of dx/dt = v, dv/dt = a. It works on numpy arrays and tensors alike."""

from typing import Any, NamedTuple


def closure(x0: Any, v0: Any, x1: Any, duration: float) -> Any:
    """v1* = 3Δ/(2T) - v0/2: the terminal velocity of least action, at which a(T) = 0."""
    return 1.5 * (x1 - x0) / duration - v0 / 2


class Hermite(NamedTuple):
    """x(t) = x0 + v0·t + β·t² + α·t³."""

    x0: Any
    v0: Any
    beta: Any
    alpha: Any

    @classmethod
    def between(cls, x0: Any, v0: Any, x1: Any, v1: Any | None, duration: float) -> "Hermite":
        """With v1 = None the terminal velocity is latent, and takes its closure."""
        gap, v1 = x1 - x0, closure(x0, v0, x1, duration) if v1 is None else v1
        beta = (3 * gap - duration * (2 * v0 + v1)) / duration**2
        return cls(x0, v0, beta, (duration * (v0 + v1) - 2 * gap) / duration**3)

    def at(self, t: Any) -> tuple[Any, Any, Any]:
        """(x, v, a) at the time t, which broadcasts against the states."""
        cubic = self.alpha * t
        x = self.x0 + t * (self.v0 + t * (self.beta + cubic))
        return x, self.v0 + t * (2 * self.beta + 3 * cubic), 2 * self.beta + 6 * cubic


def embed(x0: Any, v0: Any, x1: Any, v1: Any | None, duration: float) -> tuple[list[Any], list[Any]]:
    """Parts of a source and of a target point, whose squared distances add up to the bridge's ∫|a|².

    Latent: 3|Δ - T·v0|²/T³. Observed: 12|Δ - T(v0 + v1)/2|²/T³ + |v1 - v0|²/T.
    """
    if v1 is None:
        gain = (3 / duration**3) ** 0.5
        return [gain * (x0 + duration * v0)], [gain * x1]
    gain, slope = (12 / duration**3) ** 0.5, duration**-0.5
    return [gain * (x0 + duration * v0 / 2), slope * v0], [gain * (x1 - duration * v1 / 2), slope * v1]


def divergence_target(observed: bool) -> float:
    """(T - t)/d · div_v a along any bridge."""
    return -4.0 if observed else -3.0
