"""The benchmarks of gated delta nets, and of trees and prefill with both gates."""
