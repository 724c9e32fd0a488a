"""Times logitguard's sampler beside candle's and llama.cpp's: one thread, the same f32 rows.

Each sampler runs each case in a process of its own. A figure is the median, over the starts, of a
process's median microseconds a row.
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
PEER_NAMES = ["candle", "llama.cpp"]
WIDTH = 151_936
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

    def peers(self) -> list[str]:
        return PEER_NAMES if self.title else ["llama.cpp"]


TOP_K = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
CASES = {
    "greedy": Case({"temperature": 0}, "greedy"),
    "top_k": Case(TOP_K, "top-k 50, top-p 0.9, temperature 0.8"),
    "temperature": Case({}, "temperature 1"),
    "top_p": Case({"top_p": 0.95}, "top-p 0.95, temperature 1"),
    "top_n_sigma": Case({"top_n_sigma": 1}),
    "typical_p": Case({"typical_p": 0.9}),
    "xtc": Case({"xtc_probability": 1, "xtc_threshold": 0.1}),
    "dry": Case({**TOP_K, "dry_multiplier": 0.8}),
}


class Timing(TypedDict):
    """What a timing program prints. Only ours has `read_us`."""

    us: float
    read_us: float
    tokens: list[int]


class Result(TypedDict):
    case: str
    ours_us: float
    read_us: float
    peers: dict[str, float]


def build_rust_program() -> Path:
    manifest = "--manifest-path=benches/peers/Cargo.toml"
    run("cargo", "build", "--release", "--examples", manifest, "--target-dir", PEERS)
    return PEERS / "release/examples/logitguard-peers"


def measure(starts: int) -> dict[tuple[str, str], list[Timing]]:
    """The timings of every start, by case and sampler."""
    rust = build_rust_program()
    commands: dict[str, list[object]] = {
        OURS: [rust, "logitguard"],
        "candle": [rust, "candle"],
        "llama.cpp": [llama_cpp("build_llama_driver", "llama_sampler")],
    }
    timings: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    with tempfile.NamedTemporaryFile(dir=PEERS) as rows:
        run(rust, "rows", rows.name, WIDTH, env={"LOGITGUARD_TEST_DATA": "tests/data"})
        pairs = [(name, sampler) for name, case in CASES.items() for sampler in [OURS, *case.peers()]]
        for case, sampler in in_turns(pairs, starts):
            params = [f"{name}={value}" for name, value in CASES[case].params.items()]
            output = run(*commands[sampler], rows.name, WIDTH, *params, env=ENVIRONMENT)
            timings[case, sampler].append(json.loads(output))
    return timings


def check_greedy_tokens(timings: dict[tuple[str, str], list[Timing]]) -> None:
    ours = timings["greedy", OURS][0]["tokens"]
    for sampler in [OURS, *PEER_NAMES]:
        for timing in timings["greedy", sampler]:
            if timing["tokens"] != ours:
                sys.exit(f"greedy tokens differ: {OURS} picked {ours}, {sampler} picked {timing['tokens']}")


def summarise(timings: dict[tuple[str, str], list[Timing]], case: str) -> Result:
    def median_us(sampler: str) -> float:
        return round(median(timing["us"] for timing in timings[case, sampler]), 3)

    return Result(
        case=case,
        ours_us=median_us(OURS),
        read_us=round(median(timing["read_us"] for timing in timings[case, OURS]), 3),
        peers={peer: median_us(peer) for peer in CASES[case].peers()},
    )


def table_row(result: Result) -> list[str]:
    ours, read, peers = result["ours_us"], result["read_us"], result["peers"]
    times = [f"{ours:,.1f}", *(f"{peers[name]:,.0f}" if name in peers else "" for name in PEER_NAMES)]
    ratio = min(peers.values()) / ours
    return [result["case"], *times, f"{ratio:.1f}", f"{read:.1f}", f"{ours / read:.2f}"]


def main() -> None:
    parser = option_parser("scripts/bench-peers", __doc__)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also write an SVG bar chart")
    options = parser.parse_args()
    if options.chart and (options.chart.is_dir() or not options.chart.parent.is_dir()):
        parser.error(f"--chart: {options.chart} is not a file in an existing folder")

    timings = measure(options.starts)
    check_greedy_tokens(timings)
    results = [summarise(timings, case) for case in CASES]
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        times = [f"{sampler}, us" for sampler in [OURS, *PEER_NAMES]]
        header = ["Case", *times, "Times the faster peer", "Bare read, us", "Bare reads"]
        print_table(header, [table_row(result) for result in results])
    if options.chart:
        titled = [(CASES[result["case"]].title, result) for result in results]
        groups = {name: {OURS: r["ours_us"], **r["peers"]} for name, r in titled if name}
        title = f"Time to sample one row of {WIDTH:,} logits, on one thread"
        options.chart.write_text(bar_chart(title, groups, OURS), encoding="utf-8")


if __name__ == "__main__":
    main()
