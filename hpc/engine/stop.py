"""Turns signals and a deadline into a flag. It imports no torch, so it can be armed before that slow import."""

import signal
import time
from types import FrameType

# A hang-up saves and stops too, unless nohup has asked for it to be ignored.
_HANG_UP = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, *_HANG_UP)
_SAFETY_SECONDS = 3


class Stop:
    """Whether this process has been asked to save and stop."""

    def __init__(self, deadline: float | None = None) -> None:
        #: By when, in seconds since the epoch, the process must be gone.
        self.deadline = deadline
        self._signal: str | None = None
        self._since = 0.0

    def arm(self) -> "Stop":
        """Makes the stop signals raise this flag instead of ending the process."""
        for number in SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # our launchers start children with these held back
        return self

    def reason(self, needed: float = 0) -> str | None:
        """Why work should stop now, if it needs `needed` seconds to reach the next chance and save."""
        if self._signal is None and self.deadline and time.time() + needed + _SAFETY_SECONDS > self.deadline:
            return "the deadline"
        return self._signal

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._signal is None:
            self._signal, self._since = signal.Signals(number).name, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._since + 1:  # a launcher may repeat the first at once
            signal.signal(number, signal.SIG_DFL)  # everything is safe to kill, and threads may be slow to end
            signal.raise_signal(number)
