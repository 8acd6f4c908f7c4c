"""The table of the intervals' coverage."""

from tests.support.coverage import SHAPES, coverage, paired_coverage

if __name__ == "__main__":
    print("| pass rates | pass@1 | pass@8 | pass@64 | pass@1, mean of 5 benchmarks |\n|---|---|---|---|---|")
    for shape, beta in SHAPES.items():
        cells = [coverage(shape, k, 4000, benchmarks) for k, benchmarks in [(1, 1), (8, 1), (64, 1), (1, 5)]]
        print(f"| {shape}, Beta{beta} |", " | ".join(f"{held:.1%} ({100 * width:.0f})" for held, width in cells), "|")
    for seeds in 3, 5:
        print(f"Paired, {seeds} seeds:", *(f"{paired_coverage(seeds, noise, 4000):.1%}" for noise in (0, 0.02, 0.05)))
