"""The planner's error against the stored traces. Run: python -m benchmarks.trace.plan_errors"""

from instruments.plan_cases import HELD_OUT, SEEN, errors, planned_step, traced_peaks, traced_steps
from vlkernels.planner.run import GIB

if __name__ == "__main__":
    for title, cases in (("Seen", SEEN), ("Held out", HELD_OUT)):
        print(f"| {title} | Traced (GiB) | Planner's error | Budget's step, traced and planned |\n|---|---|---|---|")
        for case, error in errors(cases).items():
            steps = f"{traced_steps()[case]}, {planned_step(case)}" if case in traced_steps() else ""
            print(f"| `{case}` | {traced_peaks()[case] / GIB:.1f} | {error:+.1%} | {steps} |")
        print()
