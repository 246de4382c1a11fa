"""Which staging of the queries, and which products, go with a format."""

import numpy as np

from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.format import KeyFormat, PlainFormat
from pallas_kernels.scoring.plain_products import PlainProducts
from pallas_kernels.scoring.plain_queries import PlainStaging
from pallas_kernels.scoring.products import PackedProducts, Products
from pallas_kernels.scoring.queries import PackedStaging, Staging


def score_dtype(key_format: KeyFormat) -> np.dtype:
    return (PlainProducts if isinstance(key_format, PlainFormat) else PackedProducts).dtype


def staging(cta: Cta, config: Config, key_format: KeyFormat) -> Staging:
    shape = cta, config.threads, config.rows, config.real_heads, config.integers
    if isinstance(key_format, PlainFormat):
        return PlainStaging(*shape, key_format)
    return PackedStaging(*shape, key_format)


def products(
    cta: Cta, config: Config, key_format: KeyFormat, rows: Value, queries_are_exact: Value, barrier: Value = 0
) -> Products:
    if isinstance(key_format, PlainFormat):
        return PlainProducts(cta, config, rows, key_format)
    return PackedProducts(cta, config, rows, key_format, queries_are_exact, barrier)
