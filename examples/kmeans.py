"""Clusters the rows of a matrix by k-means on two devices, and checks the result against NumPy.

    python examples/kmeans.py [points.npy]

Without a file it clusters scikit-learn's handwritten digits.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import eagre as eg

DEVICES = ("CPU:0", "CPU:1")
CLUSTERS = 10
STEPS = 20


def nearest(xp, points, centres):
    """The index of each point's nearest centre. `xp` is `eagre` or `numpy`: the code is the same."""
    return xp.argmin(xp.sum(centres * centres, axis=1) - 2 * (points @ centres.T), axis=1)


def totals(xp, points, centres):
    """For each centre, the sum of the points that are nearest to it, and their number."""
    members = xp.astype(nearest(xp, points, centres) == xp.arange(len(centres))[:, None], points.dtype)
    return members @ points, xp.sum(members, axis=1, keepdims=True)


def kmeans(xp, shards, centres):
    """In eagre, each shard's share of a step runs on that shard's device, and the loop never waits for it."""
    for _ in range(STEPS):
        sums, counts = (sum(parts) for parts in zip(*(totals(xp, shard, centres) for shard in shards), strict=True))
        centres = xp.where(counts > 0, sums / xp.maximum(counts, 1), centres)
    return centres


def load_points(path):
    """The matrix in a `.npy` file. Raises `ValueError`, with the reason, if it cannot be clustered."""
    try:
        with path.open("rb") as file:
            points = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror or error}") from None
    except (ValueError, MemoryError) as error:
        raise ValueError(f"it is not a .npy file of numbers: {error}") from None
    if points.dtype.kind not in "biuf":
        raise ValueError(f"it must hold real numbers, not {points.dtype}")
    if points.ndim != 2 or points.shape[0] < len(DEVICES) or points.shape[1] == 0:
        raise ValueError(f"it must be a matrix with a row for each of two or more points, not of shape {points.shape}")
    points = points.astype(np.float64)
    if not np.isfinite(points).all():
        raise ValueError("it holds NaN or infinite values")
    return points


def load_digits():
    from sklearn import datasets  # slow to import, and not needed with a file

    return datasets.load_digits().data


def cluster(points):
    """Returns the shards and the centres, both still on their devices."""
    first = np.random.default_rng(0).choice(points, min(CLUSTERS, len(points)), replace=False)
    parts = np.array_split(points, len(DEVICES))
    shards = [eg.asarray(part, device=device) for part, device in zip(parts, DEVICES, strict=True)]
    centres = kmeans(eg, shards, eg.asarray(first))

    labels = np.concat(eg.get([nearest(eg, shard, centres) for shard in shards]))  # the first wait
    print(f"Clustered {len(points)} points of {points.shape[1]} features on {' and '.join(DEVICES)}, {STEPS} steps.")
    print("Cluster sizes:", *np.bincount(labels, minlength=len(first)))
    if not np.allclose(centres.numpy(), kmeans(np, parts, first)):
        sys.exit("The centres differ from NumPy's.")
    print("The centres match NumPy's.")
    return shards, centres


def show_deferred_error(points):
    print("\nA deferred error. The faulty op returns at once, and reading its result says where it was issued:")
    product = points @ eg.ones((points.shape[1] + 1, 2))
    total = eg.sum(product)
    try:
        float(total)
    except eg.errors.InvalidArgumentError as error:
        print(f"{type(error).__name__}: {error}")


def show_provenance(record, depth=0):
    where = f"{Path(record.filename).name}:{record.lineno} in {record.function}"
    device = record.device.rpartition("device:")[2]
    print(f"{'  ' * (depth + 1)}{record.op} at {where}, on {device}: {record.placement_reason}")
    if depth < 2:
        for source in record.inputs:
            show_provenance(source, depth + 1)


def show_memory(context):
    print("\nMemory:")
    for device in DEVICES:
        info = context.get_memory_info(device)
        print(f"  {device}: {info['current']:,} bytes now, {info['peak']:,} at the peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="?", type=Path, help="a .npy file with one row for each point")
    path = parser.parse_args().data
    try:
        points = load_digits() if path is None else load_points(path)
    except ValueError as error:
        parser.error(f"{path}: {error}")

    context = eg.init(cpu_devices=len(DEVICES), gpus=0)
    shards, centres = cluster(points)
    show_deferred_error(shards[1])
    print("\nThe provenance of the centres, three ops deep:")
    show_provenance(centres.provenance)
    show_memory(context)


if __name__ == "__main__":
    main()
