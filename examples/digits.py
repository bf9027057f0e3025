"""Trains an MLP on scikit-learn's handwritten digits, data-parallel, and checks the losses against one device.

Usage: python examples/digits.py [--devices N] [--epochs N]
"""

import argparse
import sys
from collections.abc import Sequence

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm.auto import trange

import eagre as eg

BATCH = 128
HIDDEN = 64
RATE = 0.1
MOMENTUM = 0.9


def first_weights() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(0, (2 / 64) ** 0.5, (64, HIDDEN)).astype(np.float32),
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": rng.normal(0, (2 / HIDDEN) ** 0.5, (HIDDEN, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }


def logits(weights, images):
    return eg.nn.gelu(images @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def share_of_loss(weights, images, labels):
    """One shard's part of the batch's mean loss. The parts add up to it even if the shards are uneven."""
    return -eg.sum(eg.nn.log_softmax(logits(weights, images)) * eg.nn.one_hot(labels, 10)) / BATCH


def train(devices: Sequence[str], images: np.ndarray, labels: np.ndarray, epochs: int):
    """Returns the trained weights, and each step's loss."""
    parallel = eg.ParallelDevice(devices)
    with parallel:
        weights = eg.tree_map(eg.Variable, first_weights())
        velocity = eg.tree_map(lambda w: eg.Variable(eg.zeros_like(w)), weights)

    @eg.function
    def step(images, labels):
        loss, gradients = eg.collective.all_reduce(eg.value_and_grad(share_of_loss)(weights, images, labels))
        for name, gradient in gradients.items():
            velocity[name].assign(MOMENTUM * velocity[name] + gradient)
            weights[name].assign_sub(RATE * velocity[name])
        return loss

    rng, losses = np.random.default_rng(0), []
    with trange(epochs, desc=f"on {len(parallel)} of the devices", unit="epoch", file=sys.stdout) as progress:
        for _ in progress:
            batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
            pending = [step(parallel.shard(images[batch]), parallel.shard(labels[batch])) for batch in batches]
            losses += eg.get([parallel.unpack(loss)[0] for loss in pending])  # the epoch's only wait
            progress.set_postfix(loss=f"{np.mean(losses[-len(batches) :]):.4f}", refresh=False)
    return eg.tree_map(lambda w: parallel.unpack(w)[0], weights), np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=2, help="how many CPU devices share each batch")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    if not (1 <= options.devices <= BATCH and options.epochs >= 1):
        parser.error(f"--devices must be from 1 to {BATCH}, and --epochs at least 1")

    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        (digits.data / 16).astype(np.float32), digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    if len(eg.context().list_logical_devices("CPU")) < options.devices:
        eg.context().set_logical_cpu_devices(options.devices)
    devices = [device.name for device in eg.context().list_logical_devices("CPU")][: options.devices]

    weights, losses = train(devices, images, labels, options.epochs)
    accuracy = np.mean(eg.argmax(logits(weights, eg.asarray(test_images)), axis=1).numpy() == test_labels)
    print(f"Accuracy on {len(test_labels)} held-out images: {accuracy:.1%}")

    _, alone = train(devices[:1], images, labels, options.epochs)
    np.testing.assert_allclose(losses, alone, atol=1e-4)
    print(f"All {len(losses)} losses match those on one device, to {np.abs(losses - alone).max():.1e}.")


if __name__ == "__main__":
    main()
