import signal
import sys
from types import FrameType

from ._cli import main


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """SIGTERM would otherwise be a crash, and put the calls that are under way in doubt."""
    handler = signal.getsignal(signal.SIGINT)  # an event loop may have its own
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _as_ctrl_c)
    sys.exit(main())
