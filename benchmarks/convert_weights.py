"""Writes a file of raw bf16 weights again as fp32, fp16, fp8 and 4-bit, for bench_kernels.

Usage: convert_weights.py weights.bf16. It needs numpy and ml_dtypes.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np


def main(source: Path) -> None:
    values = np.fromfile(source, ml_dtypes.bfloat16).astype(np.float32)
    groups = values.reshape(-1, 128)
    scaled = groups / np.abs(groups).max(axis=1, keepdims=True).clip(min=1e-30)
    nibbles = (np.rint(scaled * 7) + 8).astype(np.uint8).ravel()

    values.tofile(source.with_suffix(".fp32"))
    values.astype(np.float16).tofile(source.with_suffix(".fp16"))
    (scaled * 448).astype(ml_dtypes.float8_e4m3fn).tofile(source.with_suffix(".fp8"))
    (nibbles[0::2] | nibbles[1::2] << 4).tofile(source.with_suffix(".int4"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
