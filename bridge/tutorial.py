"""The torch function of `pallas_kernels.tutorial`. It is no part of the interface."""

from torch import Tensor

from pallas_kernels import tutorial
from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.op import Implementation


@mirrors(tutorial.page_scores, tutorial.PAGE_SCORES)
def page_scores(
    q: Tensor,
    keys: Tensor,
    pages: Tensor,
    *,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """The score of every key of each row's pages."""
    return dispatch.run(tutorial.PAGE_SCORES, tutorial.PageScores(q, keys, pages), out, implementation, copy)
