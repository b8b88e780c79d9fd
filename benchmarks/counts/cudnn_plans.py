"""The plans that cuDNN would build in a run. Run: python -m benchmarks.counts.cudnn_plans [--seeds N]"""

from argparse import ArgumentParser
from statistics import mean

from instruments.cudnn_plans import LAST_STEPS, STEPS, count_plans

RUNS = [(124, 1), (512, 1), (4096, 1), (None, 1), (512, 2), (512, 8)]  # the longest completion, and the ring's ranks


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    print(f"| Completions of up to | Ranks | Plans in {STEPS} steps | In the last {LAST_STEPS}: mean, most | Pairs |")
    print("|---|---|---|---|---|")
    for longest, ranks in RUNS:
        counts = [count_plans(longest, seed, ranks) for seed in seeds]
        plans, late = mean(sum(count.new_plans) for count in counts), [count.late_plans for count in counts]
        share = mean(count.pairs_on_cudnn / count.pairs for count in counts)
        print(f"| {longest or '128 to 4096'} | {ranks} | {plans:.0f} | {mean(late):.1f}, {max(late)} | {share:.1%} |")


if __name__ == "__main__":
    main()
