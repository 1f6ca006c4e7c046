"""The tile IR that both front ends build and both back ends consume. Use it as `from tegula import ir`."""

from tegula.ir.buffer import *
from tegula.ir.builder import *
from tegula.ir.expr import *
from tegula.ir.kernel import *
from tegula.ir.operators import *
from tegula.ir.ranges import Range as Range
from tegula.ir.stmt import *
from tegula.ir.types import *
from tegula.ir.visit import *
