"""How evenly attention work falls to the ranks. Run: python -m benchmarks.counts.balance"""

from instruments.balance import PACKS, work_by_step


def main() -> None:
    print("Busiest rank over the mean, worst of 2 to 32 ranks\n")
    print("| Pack | Tokens | In total | Summed over ring steps |\n|---|---|---|---|")
    for name, mask in PACKS.items():
        works = [work_by_step(mask, world_size) for world_size in range(2, 33)]
        total = max(work.sum(axis=0).max() * len(work) / work.sum() for work in works)
        by_step = max(work.max(axis=1).sum() * len(work) / work.sum() for work in works)
        print(f"| {name} | {len(mask):,} | {total:.3f} | {by_step:.3f} |")


if __name__ == "__main__":
    main()
