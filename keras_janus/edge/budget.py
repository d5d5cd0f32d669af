"""Holding a cascade to its mean cost, on frames that are harder than calibration's."""

import heapq
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from keras_janus.core.plan import Cascade

T = TypeVar("T")
Task = TypeVar("Task")

# These count frames, or the budget of that many frames.
_RANKED = 200  # A frame is ranked among this many recent ones.
_MOST_SAVED = 600  # Or a quiet night would pay for a day at full cost.
_TOLERANCE = 24  # The most that a stream may owe: 4% of 600 frames.
# A new stream may borrow a few second passes besides, and pays them back over its first frames.
_LOAN_PASSES, _LOAN_FRAMES = 4, 200


class Budget:
    """Decides which unsure frames get a second opinion. It reads no clock.

    Each frame earns `mean_cost`, and pays for its passes. While the balance allows, every unsure
    frame is admitted. Once it does not, only the least sure are, as many as the balance can
    bear, until it has recovered. Frames are admitted as they come, from any thread.
    """

    def __init__(self, mean_cost: float) -> None:
        self.mean_cost, self._balance, self._frames = mean_cost, 0.0, 0
        self._recent: deque[float] = deque(maxlen=_RANKED)
        self._overspent, self._lock = False, threading.Lock()

    def admit(self, cascade: Cascade, margin: float) -> bool:
        """Charges a frame its first pass. If it gets a second, charges that too and says so."""
        spare, price = self.mean_cost - cascade.first.cost, cascade.second.cost
        loan = min(_LOAN_PASSES * price, _LOAN_FRAMES * spare)
        most_owed = max(_TOLERANCE * self.mean_cost, price)
        with self._lock:
            self._balance = min(self._balance + spare, _MOST_SAVED * self.mean_cost)
            self._frames += 1
            self._recent.append(margin)
            balance = self._balance + loan * max(1 - self._frames / _LOAN_FRAMES, 0)
            if balance >= most_owed:
                self._overspent = False
            if margin >= cascade.threshold:
                return False
            room = balance - price + most_owed
            if room < 0:
                self._overspent = True
            if self._overspent:
                # With no debt, the share that the spare cost pays for. With no room, none.
                share = spare / price * room / (most_owed - price / 2)
                if sum(other < margin for other in self._recent) >= share * len(self._recent):
                    return False
            self._balance -= price
            return True

    def charge(self, cost: float) -> None:
        """Adds work that `admit` did not foresee, or takes back what was not done."""
        with self._lock:
            self._balance -= cost


class OrderedBudget:
    """Admits a batch's frames in the order of its tasks, so that threads change no answer.

    A task's first frame goes to the client's `budget`. Its second, which is another region, goes to
    a budget of all second frames, and so on: else a task would await every pass of the one before.
    """

    def __init__(self, budget: Budget) -> None:
        self.mean_cost, self.charge = budget.mean_cost, budget.charge
        self._changed = threading.Condition()
        self._budgets = defaultdict(lambda: Budget(budget.mean_cost), {0: budget})
        # Sure frames wait for nothing, so they are put by here until their turn.
        self._early: dict[int, list[tuple[int, float]]] = defaultdict(list)
        self._frames_done: dict[int, int] = {}  # By unfinished task, in their order.
        self._thread = threading.local()

    def numbered(self, tasks: Iterable[Task]) -> Iterator[tuple[int, Task]]:
        for number, task in enumerate(tasks):
            with self._changed:
                self._frames_done[number] = 0
            yield number, task

    def run(self, work: Callable[[Task], T], numbered: tuple[int, Task]) -> T:
        """Does a task that `numbered` gave, in this thread."""
        number, task = numbered
        self._thread.task = number
        try:
            return work(task)
        finally:
            with self._changed:
                del self._frames_done[number]
                self._changed.notify_all()

    def admit(self, cascade: Cascade, margin: float) -> bool:
        task, sure = self._thread.task, margin >= cascade.threshold
        with self._changed:
            frame = self._frames_done[task]
            budget, early = self._budgets[frame], self._early[frame]
            self._changed.wait_for(lambda: sure or self._in_turn(frame) == task)
            heapq.heappush(early, (task, margin))
            admitted, turn = False, self._in_turn(frame)
            while early and early[0][0] <= turn:
                admitted = budget.admit(cascade, heapq.heappop(early)[1])
            self._frames_done[task] += 1
            self._changed.notify_all()
        return admitted

    def _in_turn(self, frame: int) -> int:
        return next(task for task, done in self._frames_done.items() if done <= frame)
