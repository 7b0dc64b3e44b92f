"""The failures that the command line reports in one line."""


class RunError(Exception):
    """Something that the user can put right: bad data, a missing run, a diverged one."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after it had saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped, and saved at step {step}; --resume goes on from there")
        self.signal_number = signal_number
