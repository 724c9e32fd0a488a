"""Writes rows of logits from three real models to standard output, for benches/false_alarms.rs.

A sequence is a line of JSON with its name, its width and its tokens, and then a row of f32 after each token
but the last. The text is this project's manual and source, so no row comes twice.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

# scripts/count-false-alarms installs these. They are too large to install for the type checker.
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

LENGTH = 256
# Each model's share of the rows. T5 is the fastest, and its output layer has ids that no token uses.
MODELS = {"google-t5/t5-small": 0.7, "openai-community/gpt2": 0.2, "HuggingFaceTB/SmolLM2-135M-Instruct": 0.1}
KINDS = ["text"] * 4 + ["loops", "masked", "masked", "padded"]


def looping(ids: Any, turn: int) -> Any:
    """After a few tokens of text, one token over and over, or two or three in turn."""
    period = 1 + turn % 3
    return torch.cat([ids[:8], ids[8 : 8 + period].repeat(LENGTH)])[: len(ids)]


def masked(rows: Any, ids: Any, turn: int) -> Any:
    """As an engine's grammar leaves them: the same few or many ids at every step, and the next token."""
    allowed = (torch.rand(rows.shape[1]) < [0.0002, 0.05, 0.25, 0.5, 0.95][turn % 5]).repeat(len(rows), 1)
    allowed.scatter_(1, ids[1:, None], True)
    return rows + torch.where(allowed, 0.0, [-torch.inf, -1e9, -1e4][turn % 3])


def padded(rows: Any, turn: int) -> Any:
    """Thousands of untrained ids with one value, or a few hundred rows of zeros in the output layer."""
    tail = rows.min(1, keepdim=True).values.expand(-1, 8192) if turn % 2 else torch.zeros(len(rows), 768)
    return torch.cat([rows, tail], 1)


def write_rows(name: str, text: str, count: int) -> None:
    is_t5 = "t5" in name
    loader = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    network = loader.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False))
    pieces = tokens.unfold(0, LENGTH + 1, LENGTH)[: -(-count // LENGTH)]
    for turn, (ids, kind) in enumerate(zip(pieces, itertools.cycle(KINDS))):
        ids = looping(ids, turn) if kind == "loops" else ids
        inputs = {"input_ids": ids[None, :16], "decoder_input_ids": ids[None, :-1]}
        rows = network(**(inputs if is_t5 else {"input_ids": ids[None, :-1]})).logits[0]
        rows = masked(rows, ids, turn) if kind == "masked" else rows
        rows = padded(rows, turn // len(KINDS)) if kind == "padded" else rows
        sys.stdout.buffer.write(f"{json.dumps([f'{name}, {kind}', rows.shape[1], ids.tolist()])}\n".encode())
        sys.stdout.buffer.write(rows.numpy().data)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/count-false-alarms", description=__doc__)
    parser.add_argument("rows", type=int, nargs="?", default=334_000, help="each is checked in three types")
    rows = parser.parse_args().rows
    files = [*sorted(Path("docs").glob("*.md")), *sorted(Path("src").rglob("*.rs"))]
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name, share in MODELS.items():
        write_rows(name, text, round(rows * share))


if __name__ == "__main__":
    main()
