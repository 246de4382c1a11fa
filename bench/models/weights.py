"""Random weights under which a model's outputs depend on its context, so that a wrong kernel changes them."""

import zlib

import torch


def make_lifelike(model: torch.nn.Module) -> None:
    """Every matrix keeps the size of its input, which leaves logits and attention scores a spread of about one."""
    for name, weight in model.named_parameters():
        x = weight.data
        generator = torch.Generator(x.device).manual_seed(zlib.crc32(name.encode()))
        if not x.is_floating_point():
            continue
        if name.endswith(("A_log", "dt_bias")):  # A state then fades over a few tokens to a few hundred.
            x.uniform_(-3, 0, generator=generator)
        elif name.endswith("bias") or name.endswith(("_base", "attn_sink")):
            x.zero_()
        elif x.ndim == 1:  # Norms and scales.
            x.fill_(1)
        else:
            x.normal_(0, x.shape[-1] ** -0.5, generator=generator)
