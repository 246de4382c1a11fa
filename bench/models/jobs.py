"""What one server is to do."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping

from bench.models.shapes import MODELS, Mode, Model, Settings, Variant

_VARIABLE = "PALLAS_KERNELS_BENCH_JOB"


@dataclasses.dataclass(frozen=True)
class Job:
    model_name: str
    variant_name: str
    mode: Mode
    folder: str
    """Shared by all the jobs of a run."""
    overrides: Settings

    @property
    def model(self) -> Model:
        return MODELS[self.model_name]

    @property
    def variant(self) -> Variant:
        return self.model.variants[self.variant_name]

    @property
    def is_timed(self) -> bool:
        return self.mode in ("off", "on")

    @property
    def path(self) -> pathlib.Path:
        return pathlib.Path(self.folder, f"{self.model_name}-{self.variant_name}-{self.mode}")

    def environment(self) -> dict[str, str]:
        return {
            _VARIABLE: json.dumps(vars(self)),
            "PALLAS_KERNELS_SGLANG": "0" if self.mode == "off" else self.model.families,
            "SGLANG_DSV4_FP4_EXPERTS": "0",  # SGLang would read their type from the checkpoint.
            "TRITON_CACHE_AUTOTUNING": "1",  # So that both sides launch the kernels that they share in the same way.
            "TORCHDYNAMO_DISABLE": "1",  # Compiling SGLang's few small torch functions would double a run's length.
        }

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Job":
        return cls(**json.loads(environment[_VARIABLE]))
