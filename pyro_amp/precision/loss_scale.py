"""The dynamic loss scale that keeps float16 gradients in range."""

from dataclasses import dataclass

GROWTH_INTERVAL = 200
# An ELBO is a sum, so the scale that works is often far below 1.
SMALLEST, LARGEST = 2.0**-40, 2.0**40


@dataclass
class LossScale:
    """Starts high: too high is noticed and costs a retry, while too low silently underflows."""

    value: float = 2.0**24
    clean_steps: int = 0

    def candidates(self) -> list[float]:
        """The scales to try, in order: one small step down, then large ones."""
        scales = [self.value, self.value / 2]
        while scales[-1] / 16 >= SMALLEST:
            scales.append(scales[-1] / 16)
        return scales

    def worked_at(self, value: float) -> None:
        self.clean_steps = self.clean_steps + 1 if value == self.value else 0
        self.value = max(value, SMALLEST)
        if self.clean_steps >= GROWTH_INTERVAL:
            self.value, self.clean_steps = min(2 * value, LARGEST), 0
