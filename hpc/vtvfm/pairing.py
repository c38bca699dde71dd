"""Pairs prior samples with data by optimal transport on the bridge's action."""

import numpy as np
import ot

from datastore.common.errors import Failure

#: The largest total error in a plan's marginals, which each add up to 1.
TOLERANCE = 1e-4
#: At the default ε a plan takes tens of iterations. One that has not converged by now never will.
_ITERATIONS = 20_000


def centred_costs(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Squared distances between rows, less their row and column means, which no plan depends on.

    What is left is one matrix product.
    """
    costs = (sources @ targets.T).astype(np.float64) * -2
    costs -= costs.mean(0)
    return costs - costs.mean(1, keepdims=True)


def entropic_plan(costs: np.ndarray, epsilon: float) -> np.ndarray:
    """Sinkhorn's plan, with ε = `epsilon` × the standard deviation of the centred costs."""
    uniform = np.full(len(costs), 1 / len(costs))
    scaled = costs / (epsilon * costs.std() or 1)
    scaled -= scaled.min(1, keepdims=True)  # now every row and column of the kernel holds a 1, so none underflows
    scaled -= scaled.min(0, keepdims=True)
    for method in ("sinkhorn", "sinkhorn_log"):  # the first is far faster, but overflows when ε is tiny
        with np.errstate(all="ignore"):
            stop = TOLERANCE / len(costs) ** 0.5
            plan = ot.sinkhorn(uniform, uniform, scaled, 1, method, numItermax=_ITERATIONS, stopThr=stop, warn=False)
        if (error := marginal_error(plan)) <= TOLERANCE:
            return plan
    raise Failure(f"Sinkhorn's marginals are off by {error:.1g}. Raise bridge.epsilon, or set bridge.pairing=exact.")


def marginal_error(plan: np.ndarray) -> float:
    """The larger of the total errors of a square plan's row sums and of its column sums."""
    return float(np.max([np.abs(plan.sum(axis) - 1 / len(plan)).sum() for axis in (0, 1)]))


def partners(sources: np.ndarray, targets: np.ndarray, kind: str, epsilon: float, uniform: np.ndarray) -> np.ndarray:
    """One target for each source, so that the prior stays exact. `uniform` holds a random number for each source."""
    if kind == "independent" or len(sources) == 1:
        return np.arange(len(sources))
    costs = centred_costs(sources, targets)
    if kind == "exact":
        return ot.emd([], [], costs - costs.min(), numItermax=10**8).argmax(1)
    cumulative = entropic_plan(costs, epsilon).cumsum(1)
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(1)
