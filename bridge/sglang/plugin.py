"""The SGLang plugin. Its hooks go through SGLang's own registry."""

import dataclasses
import importlib
import logging
import pkgutil
from typing import Any

from pallas_kernels import plugins
from pallas_kernels.bridge import plugin
from pallas_kernels.bridge.sglang import families, warming
from pallas_kernels.bridge.sglang.common import Server

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Plugin(plugin.Plugin):
    engine, version, setting = "SGLang", "1.0.1", plugins.SGLANG_SETTING

    originals: dict[str, Any] = dataclasses.field(default_factory=dict)

    def register(self) -> None:
        """SGLang applies the hooks once every plugin has registered its own."""
        registry = importlib.import_module("sglang.srt.plugins.hook_registry")
        add, kinds = registry.HookRegistry.register, registry.HookType
        for target, wrapper in self.wrappers().items():
            self.originals[target] = pkgutil.resolve_name(target)
            add(target, wrapper, kinds.AROUND)
        add(f"{_SCHEDULER}.get_init_info", self.get_ready, kinds.BEFORE)
        add(f"{_SCHEDULER}.get_internal_state", self._add_report, kinds.AFTER)

    def get_ready(self, server: Any) -> None:
        """`server` is a scheduler."""
        missed = [target for target, original in self.originals.items() if pkgutil.resolve_name(target) is original]
        if missed and not self.has_captured:
            logger.error("SGLang did not apply these hooks of pallas-kernels: %s", ", ".join(missed))
        super().get_ready(server)

    def _describe(self, server: Any) -> Server:
        return warming.describe(server)

    def _warm_up(self, server: Any) -> None:
        super()._warm_up(server)
        if self.report()["calls"] or server.tp_worker.model_runner.decode_cuda_graph_runner is None:
            plugin.attempt_to_warm_up("batches beyond the graphs", lambda: warming.step_beyond_the_graphs(server))

    def _add_report(self, reply: Any, *_: Any, **__: Any) -> None:
        reply.internal_state["pallas_kernels"] = self.report()


def register() -> Plugin | None:
    if not (asked := plugins.asked(Plugin.setting)):
        return None
    if chosen := Plugin.choose(asked, families.make()):
        chosen.register()
    return chosen
