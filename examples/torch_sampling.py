"""Samples text from a small language model, first with `torch.topk` and then with ours. The tokens are the same.

The model is downloaded from Hugging Face on first use (270 MB). Without a GPU, our function calls torch's.
"""

from collections.abc import Callable

import torch
import transformers

from pallas_kernels.bridge import drop_in

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue? Because"
TOP_K, TOP_P = 50, 0.9

type TopK = Callable[[torch.Tensor, int], torch.return_types.topk]


def sample(logits: torch.Tensor, topk: TopK) -> torch.Tensor:
    """One of the best `TOP_K` tokens: of the fewest among those that make up `TOP_P` of their probability."""
    values, tokens = topk(logits, TOP_K)
    odds = values.softmax(-1)
    odds = odds.masked_fill(odds.cumsum(-1) - odds >= TOP_P, 0)  # This needs the values in descending order.
    return tokens.gather(-1, torch.multinomial(odds, 1))


@torch.no_grad()
def generate(model: torch.nn.Module, prompt: torch.Tensor, topk: TopK, count: int) -> list[int]:
    torch.manual_seed(0)
    tokens, cache = [prompt], None
    for _ in range(count):
        output = model(tokens[-1], past_key_values=cache, use_cache=True)
        tokens.append(sample(output.logits[:, -1], topk))
        cache = output.past_key_values
    return [int(token) for token in tokens[1:]]


def main(count: int = 30) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # In 16 bits many logits tie, and torch does not say in which order it gives those.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
    network: torch.nn.Module = model
    theirs, ours = (generate(network.to(device), prompt, topk, count) for topk in (torch.topk, drop_in.topk))
    print(f"torch.topk:   {PROMPT}{tokenizer.decode(theirs)}")
    print(f"drop_in.topk: {PROMPT}{tokenizer.decode(ours)}")
    print("The tokens are the same." if ours == theirs else "The tokens differ.")


if __name__ == "__main__":
    main()
