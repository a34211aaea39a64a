"""Meta-analysis of conversion lift studies: estimates the distribution of their true effects.

`studies` turns counts into estimates. `meta` reads those and calls `pooling`, which always gives
`random_effects` estimates, and with few studies stops at `small_sample`. Otherwise it runs an
empirical Bayes deconvolution: `protocols` sets up the problem (with `precision`), `deconvolution`
fits the `gmodel` to the `likelihood`, and `summaries` and `shrinkage` give quantiles and each
study's shrunken effect, as `results`. Separately, `balance` checks the randomisation, with
`uniformity`.
"""

from .balance import Balance, balance
from .meta import meta
from .results import Meta
from .studies import Lift, lift

__all__ = ["Balance", "Lift", "Meta", "balance", "lift", "meta"]
