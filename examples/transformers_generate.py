"""Patches a small Kimi-Linear from Transformers, and generates with it. It runs on a GPU or a CPU.

The weights are random. For real ones, build the model with `AutoModelForCausalLM.from_pretrained` instead.
"""

import torch
import transformers

from pallas_kernels.bridge.transformers import patch


def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    config = transformers.AutoConfig.for_model(
        "kimi_linear",
        vocab_size=512,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        mlp_layer_types=["dense"] * 4,
        linear_num_heads=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = model.to("cuda" if on_gpu else "cpu").eval()
    prompt = torch.randint(1, config.vocab_size, (1, 16), device=model.device)
    print("Unpatched:", model.generate(prompt, max_new_tokens=8)[0, 16:].tolist())

    # Without a GPU the model would simply keep its own code. "xla" has our references serve instead.
    patched = patch(model, implementation=None if on_gpu else "xla")
    print("Patched:  ", model.generate(prompt, max_new_tokens=8)[0, 16:].tolist())
    print("Replaced: ", *patched.replaced)
    tally = patched.calls["kda"]
    print(f"{'Our kernels' if on_gpu else 'Our XLA references'} served {tally['served']} calls.")
    print("Left to the model:", tally["handed_back"])


if __name__ == "__main__":
    main()
