"""Puts numpy's vector loops to work on each type, and prints a digest of each result.

numpy picks its loops by the CPU, and they may differ in the last bit of a sine or a sum. So the
inputs are such that results are exact, or else the results are rounded to half their precision.
"""

import hashlib

import numpy as np

random = np.random.default_rng(1)


def show(name, result):
    result = np.ascontiguousarray(result)
    print(name, f"{result.shape} {hashlib.md5(result).hexdigest()}", sep="\t")


def exact(a, b, order):
    return {
        "arithmetic": (a + b) * b - a,
        "divide": a // b,
        "compare": np.where(a > b, a, np.minimum(a, b + b)),
        "extremes": [a.min(), a.max(), a.argmin(), a.argmax()],
        "sum": a.cumsum(dtype=np.float64),
        "sort": np.sort(a),
        "argsort": a[np.argsort(a)],
        "stable": np.argsort(a, kind="stable"),
        "gather": a[order][::3] + b[::3],
        "unique": np.unique(a, return_counts=True)[1],
        "search": np.searchsorted(np.sort(b), a),
        "root": np.sqrt(a.astype(np.float32)) / b.astype(np.float32),
    }


for kind in ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32", "float64"]:
    a, b = random.integers(1, 120, (2, 100_003)).astype(kind)
    for name, result in exact(a, b, random.permutation(len(a))).items():
        show(f"{kind}.{name}", result)

for kind in ["int32", "float32", "float64", "complex128"]:
    a, b = random.integers(-9, 9, (2, 257, 257)).astype(kind)
    # Adding zero gives every zero the same sign.
    show(f"{kind}.matmul", a @ b + 0)
    show(f"{kind}.einsum", np.einsum("ij,ij->i", a, b) + 0)

x = random.integers(1, 1 << 20, 20_011) / (1 << 17)
for function in [np.sin, np.cos, np.tan, np.exp, np.log, np.log1p, np.tanh, np.arctan, np.cbrt]:
    show(function.__name__, function(x).astype(np.float32))

whole = random.integers(0, 100, 1 << 16)
show("fft", np.rint(np.fft.irfft(np.fft.rfft(whole) ** 2)).astype(np.int64))
matrix = random.integers(-9, 9, (200, 200)) + 500 * np.eye(200)
show("solve", np.rint(np.linalg.solve(matrix, matrix @ whole[:200])).astype(np.int64))
show("eigenvalues", np.linalg.eigvalsh(matrix + matrix.T).astype(np.float32))
np.save("whole.npy", whole)
show("mapped", np.load("whole.npy", mmap_mode="r").cumsum())
