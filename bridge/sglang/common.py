"""What all adapters share."""

from typing import Any

KERNELS: dict[str, Any] = {"implementation": "pallas"}
"""SGLang's own kernels are a better fallback than XLA."""


def require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"pallas-kernels needs {what}")


def rows_each(rows: int, promised: int) -> int:
    return promised if promised > 1 and rows % promised == 0 else 1


def gatherer(ranks: Any) -> dict[str, Any]:
    """Our keywords for an object that has a `GroupCoordinator` as `group`, a `rank` and a `world`."""

    def all_gather(x: Any) -> Any:
        x = x.view(-1, x.shape[-1])
        ranks.group.all_gather_into_tensor(out := x.new_empty(ranks.world * len(x), x.shape[1]), x)
        return out

    return dict(group=all_gather, rank=ranks.rank, world=ranks.world)
