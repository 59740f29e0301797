"""Where the decoder's operations put their launches: in a captured step, or to run at once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.launches import Launcher, launching
from bitlinear.backends.cpu.memory import BufferPool
from bitlinear.backends.cpu.program import Program
from bitlinear.backends.decoder import Result


class Recorder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.buffers = isa, BufferPool()
        self._captured: Launcher | None = None

    @property
    def capturing(self) -> bool:
        return self._captured is not None

    def launching(self) -> AbstractContextManager[Launcher]:
        return nullcontext(self._captured) if self._captured else launching(self.isa, self.buffers)

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        program = Program(self.isa)
        self._captured = Launcher(program, BufferPool())
        try:
            result = work()
        finally:
            self._captured = None

        def replay() -> Result:
            program.run()
            return result

        return replay
