"""Starts the `jitquant` command. It is outside the package, since importing that takes seconds."""

import signal
import sys


def main() -> None:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        # Nothing needs cleaning up yet, and a KeyboardInterrupt inside torch's import can abort it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from jitquant import cli
    except (ImportError, MemoryError) as error:
        print(f"Error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2)
    signal.signal(signal.SIGINT, handler)
    cli.main()
