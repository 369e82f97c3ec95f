"""The budget is the time that one `tuner run` may take."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float  # This is a Unix time.

    def spent(self) -> float:
        return time.time() - self.started

    def left(self) -> float:
        """Return the seconds that are left, less a reserve for writing the result."""
        return 0.95 * self.seconds - self.spent()

    def deadline(self, share: float) -> float:
        """Return the Unix time at which work that starts now has used this share of the budget."""
        return time.time() + min(share * self.seconds, max(self.left(), 1))

    @property
    def sweep_seconds(self) -> float:
        """A sweep over knobs or batch sizes stops after this long, since a trace replays slowly."""
        return max(0.1 * self.seconds, 10)
