"""The main job: condition a million Gaussians, then fit VBPCA to scikit-learn's digits."""

from benchmarks.__main__ import main
from benchmarks.vbpca import digits_demo

if __name__ == "__main__":
    print("Conditioning a million Gaussians on half their coordinates, checked against each peer")
    main(["--cases", "condition", "--sizes", "4", "8", "--batch", "1000000"])
    print()
    digits_demo()
