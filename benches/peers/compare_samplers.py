"""Times logitguard's sampler beside candle's and llama.cpp's: one thread, the same f32 rows.

The rows are those of scripts/record-rows. Each sampler runs each case in a process of its own. A figure is
the median, over the starts, of a process's mean microseconds a row.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypedDict

from chart import bar_chart
from harness import PEERS, in_turns, llama_cpp, option_parser, print_table, run

OURS = "logitguard"
GUMBEL = "ours, Gumbel"
PEER_NAMES = ["candle", "llama.cpp"]
MODELS = ["xlm-r", "smollm2", "gpt2"]
RECORDINGS = Path("target/rows")
ENVIRONMENT = {
    "RAYON_NUM_THREADS": "1",
    # The peers allocate row-sized buffers on every call. A long-lived heap would not give those back to
    # the kernel each time, so neither does this one: page faults are not charged to them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


class Case(NamedTuple):
    """What `params` leaves out is off, and a temperature of 0 is greedy."""

    params: dict[str, float]
    # The chart has the cases that every peer can run.
    title: str | None = None
    # Whether the draw that we take matters to the time.
    both_draws: bool = False

    def peers(self) -> list[str]:
        return PEER_NAMES if self.title else ["llama.cpp"]

    def samplers(self) -> list[str]:
        return [OURS, *([GUMBEL] if self.both_draws else []), *self.peers()]


TOP_K = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
CASES = {
    "greedy": Case({"temperature": 0}, "greedy"),
    "top_k": Case(TOP_K, "top-k 50, top-p 0.9, temperature 0.8"),
    "temperature": Case({}, "temperature 1", both_draws=True),
    "top_p": Case({"top_p": 0.95}, "top-p 0.95, temperature 1", both_draws=True),
    "top_n_sigma": Case({"top_n_sigma": 1}),
    "typical_p": Case({"typical_p": 0.9}),
    "xtc": Case({"xtc_probability": 1, "xtc_threshold": 0.1}),
    "dry": Case({**TOP_K, "dry_multiplier": 0.8}),
}


class Timing(TypedDict):
    """What a timing program prints. llama.cpp's has only the first and the last."""

    us: float
    worst_us: float
    read_us: float
    tokens: list[int]


class Result(TypedDict):
    model: str
    case: str
    ours_us: float
    worst_us: float
    gumbel_us: float | None
    read_us: float
    peers: dict[str, float]


def build_rust_program() -> Path:
    manifest = "--manifest-path=benches/peers/Cargo.toml"
    run("cargo", "build", "--release", "--examples", manifest, "--target-dir", PEERS)
    return PEERS / "release/examples/logitguard-peers"


def measure(model: str, starts: int) -> dict[tuple[str, str], list[Timing]]:
    """The timings of every start, by case and sampler."""
    rust, recording = build_rust_program(), RECORDINGS / f"{model}.safetensors"
    timings: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    with tempfile.NamedTemporaryFile(dir=PEERS) as rows:
        width = int(run(rust, "rows", recording, rows.name))
        commands: dict[str, list[object]] = {
            OURS: [rust, "logitguard", recording],
            GUMBEL: [rust, "logitguard", recording, "draw=gumbel"],
            "candle": [rust, "candle", recording],
            "llama.cpp": [llama_cpp("build_llama_driver", "llama_sampler"), rows.name, width],
        }
        pairs = [(name, sampler) for name, case in CASES.items() for sampler in case.samplers()]
        for case, sampler in in_turns(pairs, starts):
            params = [f"{name}={value}" for name, value in CASES[case].params.items()]
            timings[case, sampler].append(json.loads(run(*commands[sampler], *params, env=ENVIRONMENT)))
    check_greedy_tokens(timings)
    return timings


def check_greedy_tokens(timings: dict[tuple[str, str], list[Timing]]) -> None:
    ours = timings["greedy", OURS][0]["tokens"]
    for sampler in [OURS, *PEER_NAMES]:
        for timing in timings["greedy", sampler]:
            if timing["tokens"] != ours:
                sys.exit(f"greedy tokens differ: {OURS} picked {ours}, {sampler} picked {timing['tokens']}")


def summarise(timings: dict[tuple[str, str], list[Timing]], model: str, case: str) -> Result:
    def median_us(sampler: str) -> float:
        return round(median(timing["us"] for timing in timings[case, sampler]), 3)

    return Result(
        model=model,
        case=case,
        ours_us=median_us(OURS),
        worst_us=round(median(timing["worst_us"] for timing in timings[case, OURS]), 3),
        gumbel_us=median_us(GUMBEL) if CASES[case].both_draws else None,
        read_us=round(median(timing["read_us"] for timing in timings[case, OURS]), 3),
        peers={peer: median_us(peer) for peer in CASES[case].peers()},
    )


def table_row(result: Result) -> list[str]:
    ours, read, peers = result["ours_us"], result["read_us"], result["peers"]
    gumbel = f"{result['gumbel_us']:,.1f}" if result["gumbel_us"] else ""
    times = [f"{peers[name]:,.0f}" if name in peers else "" for name in PEER_NAMES]
    ratios = [f"{min(peers.values()) / ours:.1f}", f"{ours / read:.1f}"]
    return [
        result["model"],
        result["case"],
        f"{ours:,.1f} ({result['worst_us']:,.0f})",
        gumbel,
        *times,
        *ratios,
    ]


def main() -> None:
    parser = option_parser("scripts/bench-peers", __doc__)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also write an SVG bar chart")
    options = parser.parse_args()
    if options.chart and (options.chart.is_dir() or not options.chart.parent.is_dir()):
        parser.error(f"--chart: {options.chart} is not a file in an existing folder")

    if not all((RECORDINGS / f"{model}.safetensors").exists() for model in MODELS):
        run("scripts/record-rows")
    measured = {model: measure(model, options.starts) for model in MODELS}
    results = [summarise(measured[model], model, case) for case in CASES for model in MODELS]
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        header = [
            "Rows",
            "Case",
            "Ours, us (worst row)",
            "Gumbel",
            *PEER_NAMES,
            "Times the faster peer",
            "Bare reads",
        ]
        print_table(header, [table_row(result) for result in results])
    if options.chart:
        titled = [(CASES[result["case"]].title, result) for result in results if result["model"] == MODELS[0]]
        groups = {name: {OURS: r["ours_us"], **r["peers"]} for name, r in titled if name}
        title = "Mean time to sample one of XLM-R's rows of 250,002 logits, on one thread"
        options.chart.write_text(bar_chart(title, groups, OURS), encoding="utf-8")


if __name__ == "__main__":
    main()
