"""What one server is to do, and what it does alike in every engine."""

import contextlib
import dataclasses
import fcntl
import json
import pathlib
import random
from collections.abc import Iterator, Mapping

from bench.models.shapes import MODELS, VOCABULARY, Mode, Model, Settings, Variant

COMPARED_TOKENS, ALTERNATIVES = 24, 8
"""Of an answer, and of the best tokens at each of its places."""
ROOM_TO_ANSWER = 512
FIRST_WORD = 4
"""The tokens below are special."""
_LONG_PROMPT = 20_000
"""More than one batch of a prefill holds."""
_VARIABLE = "PALLAS_KERNELS_BENCH_JOB"


def prompt(words: random.Random, length: int) -> list[int]:
    return words.choices(range(FIRST_WORD, VOCABULARY), k=length)


@dataclasses.dataclass(frozen=True)
class Job:
    model_name: str
    variant_name: str
    mode: Mode
    folder: str
    """Shared by all the jobs of a run."""
    overrides: Settings
    rounds: int = 0
    """Of a soak."""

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
    def longest(self) -> int:
        return (
            max(self.variant.context, *self.model.prompts, _LONG_PROMPT if self.mode == "soak" else 0) + ROOM_TO_ANSWER
        )

    @property
    def path(self) -> pathlib.Path:
        return pathlib.Path(self.folder, f"{self.model_name}-{self.variant_name}-{self.mode}")

    def environment(self) -> dict[str, str]:
        return {
            _VARIABLE: json.dumps(vars(self)),
            f"PALLAS_KERNELS_{self.model.engine.upper()}": "0" if self.mode == "off" else self.model.families,
            "SGLANG_DSV4_FP4_EXPERTS": "0",  # SGLang would read their type from the checkpoint.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that its steps can be taken, and profiled, one by one.
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It would compile for minutes, and greedy sampling does not call it.
            "VLLM_NO_USAGE_STATS": "1",
            "TRITON_CACHE_AUTOTUNING": "1",  # So that both sides launch the kernels that they share in the same way.
            "TORCHDYNAMO_DISABLE": "1",  # Compiling the engines' few small torch functions would double a run's length.
        }

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Job":
        return cls(**json.loads(environment[_VARIABLE]))

    def write(self, name: str, content: object) -> None:
        (self.path / f"{name}.json").write_text(json.dumps(content))

    def write_model(self) -> None:
        self.write("config", self.model.config)
        words = dict(type="WordLevel", vocab={str(i): i for i in range(VOCABULARY)}, unk_token="0")
        self.write("tokenizer", dict(version="1.0", added_tokens=[], model=words))
        self.write("tokenizer_config", dict(tokenizer_class="PreTrainedTokenizerFast"))

    @contextlib.contextmanager
    def gpu(self, *, alone: bool) -> Iterator[None]:
        """Servers start and answer side by side, but none is timed while another uses the GPU."""
        with open(self.path.parent / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield
