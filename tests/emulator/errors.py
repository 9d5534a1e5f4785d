"""What the emulator reports. None is a RuntimeError, which tdsl would take for the driver's refusal."""


class Unsupported(Exception):
    """The PTX uses something that is not modelled."""


class Fault(Exception):
    """The kernel did something whose outcome a GPU does not define."""
