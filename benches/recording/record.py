"""Records rows of logits from three real models, for the benchmarks.

Each model reads text.txt. A file gets `logits`, its rows at evenly spaced positions, and `history`, the ids
of the text. No row is picked by how it looks.
"""

import argparse
from pathlib import Path
from typing import Any

# scripts/record-rows installs these. They are too large to install for the type checker.
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from safetensors.torch import save_file  # type: ignore[import-not-found]

ROWS = 32
# GPT-2's rows are flat, XLM-R's are wide, and SmolLM2's are those of a chat model.
MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}


def next_token_rows(model: str, ids: Any, positions: list[int]) -> Any:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return network(ids[None]).logits[0, positions]


def masked_rows(model: str, ids: Any, positions: list[int], mask: int) -> Any:
    network = transformers.AutoModelForMaskedLM.from_pretrained(model, dtype=torch.float32)
    return network(ids.index_fill(0, torch.tensor(positions), mask)[None]).logits[0, positions]


def record(model: str, text: str, path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = torch.tensor(tokenizer.encode(text))
    positions = [(row + 1) * len(ids) // (ROWS + 1) for row in range(ROWS)]
    if tokenizer.mask_token_id is None:
        logits = next_token_rows(model, ids, positions)
    else:
        logits = masked_rows(model, ids, positions, tokenizer.mask_token_id)
    save_file({"logits": logits.contiguous(), "history": ids.int()}, path)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/record-rows", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("target/rows"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    torch.set_grad_enabled(False)
    for name, model in MODELS.items():
        record(model, text, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main()
