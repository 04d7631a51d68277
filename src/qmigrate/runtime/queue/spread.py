"""Where in the queue a batch is taken from.

MongoDB cannot skip locked documents, so workers that all take the head mostly lose to each other.
A worker that loses races picks a batch at random from a window at the head. The window shrinks as
it wins, and is gone soon after its last loss: a lone worker takes jobs strictly in order.
"""

import random
import time

WIDEST = 32  # batches
_FORGET_SECONDS = 5


class Spread:
    def __init__(self) -> None:
        self._width = 1.0
        self._lost_at = 0.0
        self._turns_away = 0
        self._random = random.SystemRandom()  # forked or seeded workers must not pick alike

    def next_batch(self) -> int:
        """How many batches to pass over. The head gets one turn in every `width`, at the least."""
        if time.monotonic() - self._lost_at > _FORGET_SECONDS:
            self._width = 1
        starved = self._turns_away + 1 >= self._width
        position = 0 if starved else self._random.randrange(round(self._width))
        self._turns_away = self._turns_away + 1 if position else 0
        return position

    def record(self, tried: int, won: int) -> None:
        if won < tried:
            self._lost_at = time.monotonic()
            self._width = min(WIDEST, self._width * (1 + 3 * (tried - won) / tried))
        else:
            self._width = max(1, self._width * 0.95)

    def overshot(self, position: int) -> None:
        """The queue ends before this batch."""
        self._width = max(1, position / 2)
