"""The slowest rank's tokens over a stock trainer's, on 8 ranks. Run: python -m benchmarks.counts.slowest_rank"""

from itertools import product

from instruments.rank_loads import SCHEDULES, Step

PROMPTS, COMPLETIONS, GROUPS_PER_RANK = (100, 1000, 8000, 43_000), (100, 1000, 8000), (1, 2, 8)
BOUND = 1.02


def main() -> None:
    print("The worst of 3 completion lengths, 3 batch sizes and 4 ways to make micro-batches\n")
    print(f"| Ranks | {' | '.join(f'Prompt of {prompt:,}' for prompt in PROMPTS)} |\n|{'---|' * (len(PROMPTS) + 1)}")
    ratios: dict[Step, float] = {}
    for schedule in SCHEDULES:
        worst = []
        for prompt in PROMPTS:
            cases = product([prompt], COMPLETIONS, GROUPS_PER_RANK, [schedule], (True, False), (True, False))
            found = {step: step.ratio() for step in (Step(*case, seed=seed) for seed, case in enumerate(cases))}
            worst.append(max(found.values()))
            ratios |= found
        print(f"| {schedule} | {' | '.join(f'{ratio:.3f}' for ratio in worst)} |", flush=True)
    if over := [f"{ratio:.3f}: {step}" for step, ratio in ratios.items() if ratio > BOUND]:
        raise SystemExit("\n".join([f"Over {BOUND}:", *over]))


if __name__ == "__main__":
    main()
