"""In-situ analysis of a running simulation or its output: wave extent, events, change points."""

from lvdask.insitu.offline import break_point, delay_time, events, replay
from lvdask.insitu.probe import Probe

__all__ = ["Probe", "break_point", "delay_time", "events", "replay"]
