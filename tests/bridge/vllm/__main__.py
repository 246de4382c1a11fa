import pkgutil
import sys

pkgutil.resolve_name(f"tests.bridge.vllm.{sys.argv[1]}")()
