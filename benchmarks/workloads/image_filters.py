"""Finds edges in noisy colour frames: grey levels, a Gaussian blur, Sobel's gradient, a threshold and a dilation."""

import numpy as np


def photograph(height: int, width: int) -> np.ndarray:
    rows, columns = np.ogrid[:height, :width]
    image = np.random.default_rng(0).integers(0, 60, (height, width, 3), dtype=np.uint8)
    image[(rows - height // 2) ** 2 + (columns - width // 3) ** 2 < (height // 4) ** 2] += 150
    image[height // 5 : height // 2, width // 2 : -width // 8, 1] += 120
    return image


def blur(image: np.ndarray, sigma: float, radius: int = 3) -> np.ndarray:
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / sigma) ** 2)
    weights /= weights.sum()
    height, width = image.shape
    padded = np.pad(image, radius, mode="reflect")
    across = sum(weight * padded[:, k : k + width] for k, weight in enumerate(weights))
    return sum(weight * across[k : k + height] for k, weight in enumerate(weights))


def sobel(image: np.ndarray) -> np.ndarray:
    p = np.pad(image, 1, mode="edge")
    gx = (p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[1:-1, :-2] + p[2:, :-2])
    gy = (p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[:-2, 1:-1] + p[:-2, 2:])
    return np.sqrt(gx**2 + gy**2)


def dilate(mask: np.ndarray) -> np.ndarray:
    grown = mask.copy()
    grown[1:] |= mask[:-1]
    grown[:-1] |= mask[1:]
    grown[:, 1:] |= mask[:, :-1]
    grown[:, :-1] |= mask[:, 1:]
    return grown


def main(n: int = 720, steps: int = 6) -> tuple[np.ndarray, ...]:
    scene, frames = photograph(n, n * 16 // 9), []
    for step in range(steps):
        rgb = scene.astype(np.float32) / 255 * (1 - 0.05 * step)  # the light fades
        grey = 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]
        smooth = blur(grey, sigma=1.4)
        gradient = sobel(smooth)
        edges = dilate(gradient > 0.3 * gradient.max())
        sharpened = np.clip(255 * (grey + 1.5 * (grey - smooth)), 0, 255).astype(np.uint8)
        sharpened[edges] = 255
        frames.append(sharpened)
    return tuple(frames)
