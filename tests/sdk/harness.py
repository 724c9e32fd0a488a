"""For scripts/check-harness: scores one task through the server and through transformers."""

import os
import sys
from typing import Any

import datasets
import lm_eval
from server import HOST, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-2
# The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "the city of Rome"],
    "What is two plus three?": ["5", "23", "seven, or a little more"],
    "Which animal barks?": ["A dog", "A goldfish", "Ein Kätzchen"],
    "How do you write Japan in Japanese?": ["日本", "Nihon 🙂", "\n\n"],
    "Water boils at 100 degrees. " * 40 + "At what temperature does it boil?": [
        "100 degrees",
        "0",
        "It never does",
    ],
}


def documents(**_: Any) -> Any:
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))


def scores(backend: str, **arguments: Any) -> list[tuple[float, bool]]:
    """Each choice's log-likelihood, and whether greedy decoding would give it."""
    task = {
        "task": "questions",
        "custom_dataset": documents,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    result = lm_eval.simple_evaluate(
        backend, arguments, tasks=[task], batch_size=4, device="cpu", bootstrap_iters=0
    )
    return [tuple(score) for sample in result["samples"]["questions"] for score in sample["filtered_resps"]]


def main() -> int:
    os.environ["no_proxy"] = HOST
    os.environ.pop("OPENAI_API_KEY", None)
    with serve(MODEL) as server:
        url = f"{server.url}/v1/completions"
        ours = scores("local-completions", base_url=url, model="under-test", tokenizer=MODEL)
    theirs = scores("hf", pretrained=MODEL, dtype="float32")
    assert len(ours) == len(theirs) == sum(map(len, QUESTIONS.values()))
    worst = max(abs(own - other) for (own, _), (other, _) in zip(ours, theirs, strict=True))
    same_greedy = [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    print(f"{len(ours)} log-likelihoods differ by at most {worst:.1e}; the greedy flags agree: {same_greedy}")
    return 0 if worst <= TOLERANCE and same_greedy else 1


if __name__ == "__main__":
    sys.exit(main())
