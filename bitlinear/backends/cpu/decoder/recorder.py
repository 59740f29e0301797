"""Where the decoder's operations put their launches: in a captured step, or to run soon."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.launches import Launcher
from bitlinear.backends.cpu.memory import BufferPool
from bitlinear.backends.cpu.program import Program
from bitlinear.backends.decoder import Result

# Some tenths of a second. Python cannot see Ctrl-C while a program runs.
_MOST_DEFERRED_WORK = 1 << 30


class Recorder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.capturing, self._deferring = isa, False, False
        self.reset()

    def reset(self) -> None:
        """Free the activations, and drop what an interrupted call left."""
        self._launcher = Launcher(Program(self.isa), BufferPool())

    @contextmanager
    def launching(self) -> Iterator[Launcher]:
        yield self._launcher
        if not self._deferring or self._launcher.program.work > _MOST_DEFERRED_WORK:
            self.flush()

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Fewer programs: where cores are shared, starting the threads can take a time slice."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self.flush()

    def flush(self) -> None:
        if not self.capturing:
            program, self._launcher.program = self._launcher.program, Program(self.isa)
            program.run()

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        self.reset()  # a step has buffers of its own
        program, self.capturing = self._launcher.program, True
        try:
            result = work()
        finally:
            self.capturing = False
            self.reset()

        def replay() -> Result:
            program.run()
            return result

        return replay
