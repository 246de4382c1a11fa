"""The ops of a gated delta net: the delta rule's, with its gates."""

from pallas_kernels import reference
from pallas_kernels.delta.arguments import Decode, Prefill, Verify
from pallas_kernels.delta.op import define
from pallas_kernels.gdn.gate import GdnGate

GDN_DECODE = define("gdn_decode", Decode, lambda _: GdnGate(), reference.gdn_decode)
GDN_VERIFY = define("gdn_verify", Verify, lambda _: GdnGate(), reference.gdn_verify)
GDN_PREFILL = define("gdn_prefill", Prefill, lambda _: GdnGate(), reference.gdn_prefill)
